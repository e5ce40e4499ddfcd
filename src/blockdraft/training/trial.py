"""Training on noise for two steps, before any answering: it shows the speed, and any fault."""

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from blockdraft.arrays import to_bfloat16
from blockdraft.backends.protocols import LoadedTarget
from blockdraft.drafters.config import DrafterConfig
from blockdraft.training.data.corpus import Corpus, Example, stored_taps
from blockdraft.training.hardware import device_of, workers
from blockdraft.training.model.initial import randomise
from blockdraft.training.model.relay import student_class
from blockdraft.training.optim.trainer import Trainer
from blockdraft.training.processes import Processes
from blockdraft.training.recipe import Recipe

_PROMPT_TOKENS, _ANSWER_TOKENS = 96, 256
_EFFICIENCY = 0.75  # Real pieces are not all full, and some steps refresh the optimiser's bases.


class _Noise(Corpus):
    def __init__(self, target: LoadedTarget, config: DrafterConfig, tokens: int) -> None:
        super().__init__(Path(os.devnull))
        random, identity = np.random.default_rng(0), target.identity
        width = len(stored_taps(config, identity)) * identity.hidden_size
        features = to_bfloat16(random.standard_normal((tokens - 1, width), np.float32))
        text = random.integers(min(target.vocab_size, tokens), size=tokens)
        self.example = Example(0, _PROMPT_TOKENS, text, features)

    def load(self, number: int) -> Example:
        return self.example


def anchors_per_second(
    target: LoadedTarget, config: DrafterConfig, recipe: Recipe, threads: int, processes: int
) -> float:
    """Of all the processes together."""
    recipe = replace(recipe, batch=-(-recipe.batch // processes))
    vocabulary = np.arange(target.vocab_size)[: recipe.trained_vocabulary or None]
    noise = _Noise(target, config, _PROMPT_TOKENS + min(recipe.answer_tokens, _ANSWER_TOKENS) + 1)
    with workers(threads, recipe.batch) as pool:
        randomise(student := student_class(config)(config, target, vocabulary, recipe))
        student.derive_tables()
        trainer = Trainer(student.to(device_of(target)), noise, [noise.example], pool, Processes())
        trainer.train_step(0)
        anchors, started = trainer.anchors, time.perf_counter()
        trainer.train_step(0)
        seconds = time.perf_counter() - started
    return _EFFICIENCY * processes * (trainer.anchors - anchors) / seconds

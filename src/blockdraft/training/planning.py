"""Fitting a run to its time: how large a drafter, and how long to answer before training it."""

import logging
import math
import time
from dataclasses import dataclass, replace
from typing import Any

import torch

from blockdraft.backends.protocols import LoadedTarget
from blockdraft.backends.pytorch.linear import matmul
from blockdraft.drafters.config import DrafterConfig
from blockdraft.evaluation.bench.rows import pass_seconds
from blockdraft.formats.fields import Fields
from blockdraft.training.data.answering import concurrency_of
from blockdraft.training.design import drafter_config
from blockdraft.training.hardware import working_dtype
from blockdraft.training.recipe import Recipe

logger = logging.getLogger(__name__)

_DEPTHS = (5, 3, 2)
_ANCHORS_PER_PARAMETER = 1  # A deeper drafter pays only once it can see this many.
_BLOCK_ON_CPU, _BLOCK_ON_GPU = 5, 16
_EPOCHS = 3  # The time is split so that training reads the answers about this often.
_ANSWER_SHARES = 0.25, 0.7
_ROWS_PER_ANSWER_TOKEN = 1.5  # Prompts take rows, and disk, too.
_SAVED_BYTES_PER_PARAMETER = 32  # The state and the drafter, both twice while they are replaced.
_TRAINING_EFFICIENCY = 0.5  # A step's arithmetic, as a share of a bare product's speed.


@dataclass(frozen=True)
class Speeds:
    """Of all processes together."""

    answer_tokens: float  # Per second.
    flops: float

    @classmethod
    def measure(cls, target: LoadedTarget, precision: str, cores: int, members: int) -> "Speeds":
        """Call it where PyTorch has been left one thread for each of the `cores`."""
        device = device_of(target)
        rows = min(concurrency_of(target), target.max_rows, target.max_positions // 4)
        seconds = pass_seconds(target, rows, [rows], repeats=3)[rows]
        size = 512 if device.type == "cpu" else 4096
        x, times = torch.ones(size, size, dtype=working_dtype(precision, device), device=device), []
        for _ in range(4):
            started = time.perf_counter()
            matmul(x, x)[0, 0].item()
            times.append(time.perf_counter() - started)
        flops = 2 * size**3 / min(times) * (cores if device.type == "cpu" else 1)
        return cls(members * rows / seconds / _ROWS_PER_ANSWER_TOKEN, members * flops)

    def anchors(self, config: DrafterConfig, recipe: Recipe) -> float:
        """Trained on in a second."""
        vocabulary = min(recipe.trained_vocabulary or math.inf, config.decoder.vocab_size)
        per_slot = 6 * (_parameters(config) + vocabulary * config.decoder.hidden_size)
        return _TRAINING_EFFICIENCY * self.flops / (config.block_size * per_slot)


def device_of(target: LoadedTarget) -> torch.device:
    return torch.device(getattr(target, "device", "cpu"))


def design(
    target: LoadedTarget, mask_token: int, recipe: Recipe, speeds: Speeds, seconds: float
) -> dict[str, Any]:
    """The config.json of the deepest drafter that `seconds`, or the recipe's steps, can train."""
    on_cpu = device_of(target).type == "cpu"
    block_size = recipe.block_size or (_BLOCK_ON_CPU if on_cpu else _BLOCK_ON_GPU)

    def with_depth(layers: int) -> dict[str, Any]:
        sized = replace(recipe, layers=layers, block_size=block_size)
        return drafter_config(sized, target.identity, mask_token)

    def affordable(layers: int) -> bool:
        config = DrafterConfig.read(Fields(with_depth(layers), "the drafter's settings"))
        anchors = recipe.steps * recipe.batch * recipe.anchors or (
            seconds * (1 - answer_share(config, recipe, speeds)) * speeds.anchors(config, recipe)
        )
        return anchors >= _ANCHORS_PER_PARAMETER * _parameters(config)

    return with_depth(recipe.layers or next(filter(affordable, _DEPTHS), 1))


def answer_share(config: DrafterConfig, recipe: Recipe, speeds: Speeds) -> float:
    share = 1 / (1 + _EPOCHS * speeds.answer_tokens / speeds.anchors(config, recipe))
    return recipe.answer_share or round(min(max(share, _ANSWER_SHARES[0]), _ANSWER_SHARES[1]), 2)


def saving_bytes(config: DrafterConfig) -> int:
    """The disk that training needs beside the answers."""
    return _SAVED_BYTES_PER_PARAMETER * _parameters(config)


def announce(
    config: DrafterConfig,
    recipe: Recipe,
    speeds: Speeds,
    prompts: int,
    answering: float,
    seconds: float,
) -> None:
    """`prompts` is 0 where the model writes its own. `answering` is a part of `seconds`."""
    answers = min(filter(None, (recipe.answers, prompts)), default=0)
    tokens = answers * recipe.answer_tokens or math.inf
    is_timed = not recipe.answers and answering * speeds.answer_tokens < tokens
    tokens = answering * speeds.answer_tokens if is_timed else tokens
    training = seconds - min(answering, tokens / speeds.answer_tokens)
    stored = (
        tokens * _ROWS_PER_ANSWER_TOKEN * 2 * (len(config.taps) + 1) * config.decoder.hidden_size
    )
    parameters = _parameters(config)
    logger.info(
        "plan: answer %s (about %s tokens and %.1f GB of disk), then train %.1fM parameters "
        "(layers=%d, block_size=%d) for %s, in about %.1f GB of memory beside the model",
        f"for {answering / 60:.1f} minutes" if is_timed else f"{answers} prompts",
        f"{float(f'{tokens:.2g}'):,.0f}",
        (min(stored, recipe.cache_gb * 1e9) + saving_bytes(config)) / 1e9,
        *(parameters / 1e6, config.decoder.layers, config.block_size),
        f"{recipe.steps} steps" if recipe.steps else f"{training / 60:.1f} minutes",
        1.2 + 4 * parameters * (6 + recipe.batch) / 1e9,
    )
    for name, phase in (("answers", "answering"), ("steps", "training")):
        if amount := getattr(recipe, name):
            logger.info(
                "%s goes by %s=%d, not by --minutes; --set %s=0 brings back the clock",
                *(phase, name, amount, name),
            )


def _parameters(config: DrafterConfig) -> int:
    return sum(map(math.prod, config.shapes().values()))

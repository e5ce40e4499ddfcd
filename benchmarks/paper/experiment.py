"""Training one design on one core, from the answers in a run's folder."""

import time

import numpy as np

from benchmarks.paper.replay import HELD_OUT_EVERY, held_out
from blockdraft.drafters.checkpoint import save_drafter
from blockdraft.drafters.config import DrafterConfig
from blockdraft.formats.fields import Fields
from blockdraft.training.data.corpus import Corpus
from blockdraft.training.data.vocabulary import rank_tokens
from blockdraft.training.design import drafter_config
from blockdraft.training.model.initial import initialise
from blockdraft.training.model.relay import student_class
from blockdraft.training.optim.trainer import Trainer
from blockdraft.training.processes import Processes

SCORED_ANSWERS = 48


class Tapped(Corpus):
    """The run's answers, with the features of only some of its taps."""

    first_anchor = 0

    def __init__(self, run, places, hidden_size):
        super().__init__(run / "answers")
        self._places, self._hidden_size = [*places, -1], hidden_size

    def load(self, number):
        example = super().load(number)
        by_tap = example.features.reshape(len(example.features), -1, self._hidden_size)
        return example._replace(
            features=by_tap[:, self._places].reshape(len(by_tap), -1),
            prompt_length=max(example.prompt_length, self.first_anchor),
        )


class Experiment:
    def __init__(self, run, model, recipe, pool, kind=None, every=HELD_OUT_EVERY):
        stored = Fields.read(run / "run.json").section("config")["dflash_config"]
        taps, identity = stored["target_layer_ids"], model.target.identity
        # The final state is stored after the taps. A design takes the nearest that there are.
        taps = np.unique([*taps, identity.layers - 1])
        self._config = drafter_config(recipe, identity, stored["mask_token_id"])
        own = self._config["dflash_config"]
        places = [abs(taps - tap).argmin() for tap in own["target_layer_ids"]]
        own["target_layer_ids"] = taps[places].tolist()
        self._pool, self.corpus = pool, Tapped(run, places, identity.hidden_size)

        self.examples = [x for x in self.corpus.outlines if x.number % every != every - 1]
        greedy = [x for x in held_out(self.corpus, every) if recipe.sampling(x.number).greedy]
        self.scored = greedy[:SCORED_ANSWERS]
        ranked = rank_tokens(self.examples, identity.vocab_size)
        self._side = {"draft_vocabulary": ranked[: recipe.vocabulary].tolist()}

        config = DrafterConfig.read(Fields(self._config, "the design"))
        kind = kind or student_class(config)
        self.student = kind(config, model.target, ranked[: recipe.trained_vocabulary], recipe)
        samples = [self.corpus.load(x.number) for x in self.examples[:32]]
        self.student.fit_feature_scale(samples)
        getattr(kind, "initialise", initialise)(self.student, samples)

    def train(self, examples, minutes):
        """A whole schedule in so much processor time. Returns the anchors seen."""
        trainer, started = self._trainer(examples), time.process_time()
        while (progress := (time.process_time() - started) / 60 / minutes) < 1:
            trainer.train_step(progress)
        return trainer.anchors

    def tau(self, examples, first_anchor=0):
        """Of one greedy chain."""
        self.corpus.first_anchor = first_anchor
        tau = self._trainer(examples).validate(examples).tau
        self.corpus.first_anchor = 0
        return tau

    def save(self, folder):
        save_drafter(folder, self._config, self.student.stored(), self._side)

    def _trainer(self, examples):
        return Trainer(self.student, self.corpus, examples, self._pool, Processes())

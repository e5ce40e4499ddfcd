"""Drafters whose quality is known, because they are told the text in advance."""

import numpy as np
from tiny import VOCAB, run

from blockdraft.engine.propose.chain import ChainProposer
from blockdraft.engine.propose.sources.block import BlockSource
from blockdraft.engine.propose.speculation import TreeProposer, free_sources

ACCURACIES = {"perfect": 1.0, "half right": 0.5, "wrong": 0.0}


class OracleDraft:
    def __init__(self, guesses, runners_up):
        self.depth, self._tokens = len(guesses), list(zip(guesses, runners_up, strict=True))

    def candidates(self, path):
        index = len(path) - 1
        return np.array(self._tokens[index]), np.float32([40, 39 * (index % 2)])


class Oracle:
    """Where it is wrong, the truth is its second guess half of the time, unless it always is."""

    taps, window = (1,), None

    def __init__(self, text, accuracy, depth=5, seed=0):
        self._text, self._accuracy, self._depth = text, accuracy, depth
        self._random = np.random.default_rng(seed)
        self.drafts = 0

    def new_context(self):
        return [0]

    def extend(self, context, chunks):
        context[0] += sum(map(len, chunks))

    def draft(self, contexts, texts, depth=None):
        self.drafts += 1
        return [self._draft(length + 1) for (length,) in contexts]

    def _draft(self, start):
        truth = np.array((self._text + [0] * self._depth)[start : start + self._depth])
        right = self._random.random(self._depth) < self._accuracy
        second = ~right & (self._random.random(self._depth) < self._accuracy)
        guesses = np.where(right, truth, (truth + 1) % VOCAB)
        return OracleDraft(guesses, np.where(second, truth, (truth + 2) % VOCAB))


def oracle_for(target, request, accuracy, **options):
    """The plain job for a request, and a drafter that knows its text."""
    plain = run(target, None, request)
    return plain, Oracle(plain.tokens, accuracy, **options)


class Trees(TreeProposer):
    """With a block drafter, or None."""

    def __init__(self, drafter, *, lookup=True, forks=True):
        models = [BlockSource(drafter)] if drafter else []
        super().__init__([*free_sources(lookup=lookup), *models], forks=forks)


class EagerTreeProposer(Trees):
    """Never learns that rows cost anything, so its trees are wide and independent of time."""

    def observe_cost(self, rows, seconds):
        self.budget.observe(rows, 1.0, 1.0)


PROPOSERS = {"chain": ChainProposer, "tree": EagerTreeProposer}

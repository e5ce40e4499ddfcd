"""The real engine and proposer against recorded answers, so that the target costs nothing."""

import numpy as np

from blockdraft.engine.loop import Engine
from blockdraft.engine.propose.speculation import TreeProposer, free_sources
from blockdraft.engine.protocols import TargetOutput


class Replay:
    """A target, and its own cache, that recites one text."""

    vocab_size = max_positions = max_rows = 10**6

    def __init__(self, tokens, features=None, hidden_size=0):
        self.length, self._tokens, self._hidden_size = 0, tokens, hidden_size
        self._features = np.empty((len(tokens), 0)) if features is None else features

    def new_cache(self, expected_length):
        return self

    def reserve(self, slots):
        pass

    def commit(self, path):
        self.length += len(path)

    def verify(self, segments, taps):
        ((_, tree, count, _),), start = segments, self.length
        choices = [self._tokens[start + depth + 1] for depth in tree.depths[-count:]]
        features = self._features[start:, : len(taps) * self._hidden_size]
        return [TargetOutput(choices, lambda path: features[: len(path)], choices.__getitem__)]


class FreeRows(TreeProposer):
    """Plans for a machine on which drafting is free, and `rows` cost the same as one."""

    def __init__(self, models, rows, lookup=True):
        super().__init__([*free_sources(lookup=lookup), *models])
        self.budget.limit, self.budget.probe = lambda *_: rows, lambda _: 0
        self.budget.may_be_dear = lambda: False
        for account in self.accounts.values():
            account.price = lambda _: 0

    def observe_cost(self, rows, seconds):
        self.budget.observe(rows, 1.0, self._expected_tokens)


def replay(proposer, recordings):
    """τ over pairs of a `Replay` and its request."""
    tokens = steps = 0
    for target, request in recordings:
        engine = Engine(target, proposer)
        job = engine.submit(request)
        while engine.jobs:
            engine.step()
        if job.error:
            raise job.error
        tokens, steps = tokens + len(job.output) - 1, steps + job.steps
    return tokens / steps

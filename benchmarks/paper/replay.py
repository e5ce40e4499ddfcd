"""The real engine and drafter against stored answers, so that the target costs nothing."""

from blockdraft.arrays import to_float32
from blockdraft.engine.loop import Engine
from blockdraft.engine.propose.speculation import TreeProposer
from blockdraft.engine.protocols import TargetOutput
from blockdraft.engine.request import Request
from blockdraft.text.loops import is_loop

HELD_OUT_EVERY = 32  # As in `blockdraft train`.


class Replay:
    """A target, and its own cache, that recites one example."""

    vocab_size = max_positions = max_rows = 10**6

    def __init__(self, example, hidden_size):
        self.length, self._tokens = 0, example.tokens.tolist()
        self._features, self._hidden_size = to_float32(example.features), hidden_size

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
    """Plans for a machine on which a pass of up to `rows` costs the same as one."""

    def __init__(self, drafter, rows, lookup=True):
        super().__init__(drafter, lookup=lookup)
        self.budget.limit = lambda *_: rows

    def observe_cost(self, rows, seconds):
        self.budget.observe(rows, 1.0, self._expected_tokens)


def held_out(corpus, every=HELD_OUT_EVERY):
    outlines = [x for x in corpus.outlines if x.number % every == every - 1]
    return [x for x in outlines if not is_loop(x.tokens[x.prompt_length :].tolist())]


def replayed_tau(proposer, examples, recipe, hidden_size):
    """Sampled answers replay with the noise that produced them."""
    tokens = steps = 0
    for example in examples:
        engine = Engine(Replay(example, hidden_size), proposer)
        prompt = example.tokens[: example.prompt_length].tolist()
        job = engine.submit(Request(prompt, example.answer_length, recipe.sampling(example.number)))
        while engine.jobs:
            engine.step()
        tokens, steps = tokens + example.answer_length - 1, steps + job.steps
    return tokens / steps

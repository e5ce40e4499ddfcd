"""The real engine and drafter against stored answers, so that the target costs nothing."""

from benchmarks.replaying import Replay, replay
from blockdraft.arrays import to_float32
from blockdraft.engine.request import Request
from blockdraft.text.loops import is_loop

HELD_OUT_EVERY = 32  # As in `blockdraft train`.


def held_out(corpus, every=HELD_OUT_EVERY):
    outlines = [x for x in corpus.outlines if x.number % every == every - 1]
    return [x for x in outlines if not is_loop(x.tokens[x.prompt_length :].tolist())]


def replayed_tau(proposer, examples, recipe, hidden_size):
    """Sampled answers replay with the noise that produced them."""

    def recorded(example):
        tokens, features = example.tokens.tolist(), to_float32(example.features)
        prompt, sampling = tokens[: example.prompt_length], recipe.sampling(example.number)
        return Replay(tokens, features, hidden_size), Request(
            prompt, example.answer_length, sampling
        )

    return replay(proposer, map(recorded, examples))

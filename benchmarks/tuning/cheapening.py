"""The τ that a drafter loses when it is made cheap as a published one is.

    python -m benchmarks.tuning.cheapening FILES [--drafter DRAFTER]...

Each row adds to the one above. Whatever its size, the drafter gets four bits, and the head of one
that has not ranked its tokens. It guesses alone, in trees of eight rows, along the same answers.
"""

import argparse

import numpy as np

from benchmarks import tables
from benchmarks.paper.replay import replayed_tau
from benchmarks.replaying import FreeRows
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.api.options import Options
from blockdraft.backends.native import backbone, draft_head
from blockdraft.engine.propose.sources.block import BlockSource
from blockdraft.evaluation.bench.suites import load_suites, request_of
from blockdraft.evaluation.doctor.probes import Probes
from blockdraft.text.loops import is_loop
from blockdraft.training.data.corpus import Example
from blockdraft.training.recipe import Recipe

ROWS, TOLERATED = 8, draft_head._TOLERATED_MISSES
STEPS = ("16 bits, whole head and block", "4-bit layers", "Trimmed head", "Shorter block")


class WholeBlock:
    def __int__(self):
        return 64

    def observe(self, drafted, used):
        pass


def answers(model, suite, taps, tokens):
    requests = [request_of(model, x, Options(max_tokens=tokens)) for x in suite.conversations]
    for probe in Probes.write(model, requests, taps, seconds=np.inf).items:
        features = np.concatenate(probe.prompt + probe.features)
        if not is_loop(probe.answer):
            yield Example(0, len(probe.context), np.array(probe.context + probe.answer), features)


def proposer(drafter, step):
    """With the first so many changes."""
    draft_head._TOLERATED_MISSES = TOLERATED if step >= 2 else -1
    source = BlockSource(drafter)
    if step < 3:
        source.depth = WholeBlock()
    return FreeRows([source], ROWS, lookup=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--drafter", action="append", help="all must read the same taps")
    parser.add_argument("--limit", type=int, default=4, help="prompts from each file")
    parser.add_argument("--tokens", type=int, default=128)
    options, backbone.LARGE_DRAFTER = parser.parse_args(), 0
    model = Model.load(options.model, Placement("native", threads=1))
    checkpoints = [model.find_drafter(name) for name in options.drafter or ["auto"]]
    suites, taps = load_suites(options.files, (), options.limit), checkpoints[0].config.taps
    examples = {x.name: list(answers(model, x, taps, options.tokens)) for x in suites}
    examples = {name: some for name, some in examples.items() if some}

    for checkpoint in checkpoints:
        checkpoint.ranking, means = (), []
        drafters = [model.drafting.drafter(x) for x in (checkpoint.as_in_paper(), checkpoint)]
        tables.header(f"Block {checkpoint.config.block_size}", *examples, "Mean τ", "Loss")
        for step, name in enumerate(STEPS):
            trees = proposer(drafters[step > 0], step)
            hidden_size = model.target.identity.hidden_size
            taus = [replayed_tau(trees, x, Recipe(), hidden_size) for x in examples.values()]
            means.append(np.mean(taus))
            loss = 1 - means[-1] / means[0]
            tables.row(name, *(f"{tau:.2f}" for tau in [*taus, means[-1]]), f"{loss:.1%}")
        print()


if __name__ == "__main__":
    main()

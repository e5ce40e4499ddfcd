"""Drafters' speed on a run's held-out prompts, in turns.

python -m benchmarks.paper.race RUN RESULTS/20-minutes/{dflash2,relay,eagle3}.0 --lookup
"""

import argparse
from pathlib import Path

from benchmarks.paper.eagle import EagleDrafter
from benchmarks.paper.replay import HELD_OUT_EVERY, held_out
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.propose.sources.block import BlockSource
from blockdraft.engine.request import Request
from blockdraft.evaluation.bench.comparison import BASELINE, Comparison, score
from blockdraft.evaluation.bench.modes import local
from blockdraft.training.data.corpus import Corpus


def proposer_of(model, folder, lookup):
    if folder.name.startswith("eagle3"):
        return model.drafting.combined(
            BlockSource(EagleDrafter(folder, model.target)), lookup=lookup
        )
    return model.proposer(folder, lookup=lookup)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("drafters", type=Path, nargs="+", help="the first is the yardstick")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--held-out-every", type=int, default=HELD_OUT_EVERY)
    parser.add_argument("--lookup", action="store_true", help="use it too, and show it alone")
    parser.add_argument("--prompts", type=int, default=20)
    parser.add_argument("--max-tokens", type=int, default=128)
    options = parser.parse_args()
    model = Model.load(options.model, Placement("native"))
    proposers = {x.name: proposer_of(model, x, options.lookup) for x in options.drafters}
    proposers |= {"lookup": model.proposer("lookup")} if options.lookup else {}
    modes = {name: local(model, x) for name, x in ({BASELINE: Proposer()} | proposers).items()}
    comparison, trials = Comparison(modes), []
    examples = held_out(Corpus(options.run / "answers"), options.held_out_every)
    for example in examples[: options.prompts]:
        prompt = example.tokens[: example.prompt_length].tolist()
        trials += comparison.run([Request(prompt, options.max_tokens, eos_tokens=model.eos_tokens)])
    against_first = [trial | {BASELINE: trial[options.drafters[0].name]} for trial in trials]
    for name in proposers:
        result = score([trials], name)
        cost = result.step_shares["draft"] + result.step_shares["tree"]
        print(
            f"{name}: tau {result.tau:.2f}, drafting {cost:.1%} of a plain step, speed-up "
            f"{ratio(result)}, over the first {ratio(score([against_first], name))}, "
            f"{result.different_outputs} different outputs"
        )


def ratio(result):
    return f"{result.speedup:.2f}× ({result.interval[0]:.2f}–{result.interval[1]:.2f})"


if __name__ == "__main__":
    main()

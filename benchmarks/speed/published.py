"""What a draft of Qwen3-4B's published designs costs beside a 4-bit pass, on random weights.

    python -m benchmarks.speed.published

It needs 5 GB of disk and no network. The speed-ups are projections, not measurements: they take
a published τ, the same chance for every guess of a chain, and the best length for these costs.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import tables
from benchmarks.speed.families import CONTEXT, SHAPES, write_model
from benchmarks.speed.shapes import QWEN3_4B, save_paper_drafter
from blockdraft.api.source import Source
from blockdraft.backends.native.drafter import NativeDrafter
from blockdraft.backends.native.precision import Precision
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.target import NativeTarget
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.evaluation.bench.rows import pass_seconds

DEPTHS, NEW_TOKENS, REPEATS = (4, 5, 7), 4, 9
LOSS = 0.08  # Of τ, allowed for making the drafter cheap.
DSPARK = {"architectures": ["Qwen3DSparkModel"], "markov_rank": 256, "block_size": 7}
# τ and the guesses that gave it, from arXiv 2602.06036 (greedy) and 2607.05147 (temperature 1).
DESIGNS = {
    "DFlash": ({}, {"mean of seven sets": (6.54, 15), "MT-Bench": (4.35, 15)}),
    "DSpark": (DSPARK, {"mean of its sets": (4.73, 7)}),
}


def draft_seconds(drafter, depth, tokens):
    """To read a step's features, draft, and follow one chain. The text is made of `tokens`."""
    random = np.random.default_rng(0)
    features = random.normal(size=(CONTEXT, 5 * QWEN3_4B["hidden_size"])).astype(np.float32)
    context, text, times = drafter.new_context(), random.choice(tokens, CONTEXT + 1).tolist(), []
    drafter.extend(context, [features])
    for _ in range(REPEATS):
        text += random.choice(tokens, NEW_TOKENS).tolist()
        started = time.perf_counter()
        drafter.extend(context, [features[:NEW_TOKENS]])
        (draft,) = drafter.draft([context], [text], depth)
        for index in range(draft.depth):
            draft.candidates(text[-1 - index :])
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def chain_tau(chance, guesses):
    return sum(chance**depth for depth in range(guesses + 1))


def projected(tau, guesses, passes, drafts):
    chance = min(np.linspace(0, 1, 1001), key=lambda x: abs(chain_tau(x, guesses) - tau))
    speedups = {
        x: (1 - LOSS) * chain_tau(chance, x) * passes[1] / (passes[x + 1] + drafts[x])
        for x in DEPTHS
    }
    return max(speedups.values()), max(speedups, key=speedups.get)


def main():
    os.environ["BLOCKDRAFT_CACHE"] = ""  # These weights will not be loaded again.
    vocabulary = QWEN3_4B["vocab_size"]
    english = np.append(np.arange(2000), np.arange(50_000, 50_100))  # One token in twenty is rare.
    with tempfile.TemporaryDirectory() as name:
        write_model(path := Path(name, "random.gguf"), *SHAPES["Qwen3-4B"])
        checkpoint, drafters = Source(path).checkpoint(), {}
        target = NativeTarget(checkpoint, Runtime(), Precision.choose(checkpoint))
        for design, (changes, _) in DESIGNS.items():
            save_paper_drafter(folder := Path(name, design), QWEN3_4B, changes)
            started = time.perf_counter()
            drafters[design] = NativeDrafter(DrafterCheckpoint(folder), target)
            print(f"A first launch fits {design} in {time.perf_counter() - started:.0f} s.")
        paper = NativeDrafter(DrafterCheckpoint(Path(name, "DFlash")).as_in_paper(), target)

        passes = pass_seconds(target, CONTEXT, [1, *(x + 1 for x in DEPTHS)], repeats=REPEATS)
        costs = ", ".join(f"{rows} rows {x / passes[1]:.2f}×" for rows, x in passes.items())
        print(f"A pass takes {passes[1] * 1000:.0f} ms: {costs}.")
        print(f"A draft with --paper takes {draft_seconds(paper, 15, english) / passes[1]:.2f}.\n")
        tables.header("Draft, in passes", *(f"{x} guesses" for x in DEPTHS), "7, whole head")
        drafts = {}
        for design, drafter in drafters.items():
            drafts[design] = {x: draft_seconds(drafter, x, english) for x in DEPTHS}
            seconds = *drafts[design].values(), draft_seconds(drafter, 7, np.arange(vocabulary))
            tables.row(design, *(f"{x / passes[1]:.2f}" for x in seconds))

    print()
    tables.header("Projection", "Published τ", "Speed-up", "At guesses")
    for design, (_, published) in DESIGNS.items():
        for sets, (tau, guesses) in published.items():
            speedup, depth = projected(tau, guesses, passes, drafts[design])
            tables.row(f"{design}, {sets}", tau, f"{speedup:.2f}×", depth)


if __name__ == "__main__":
    main()

"""What the default costs a mixture of experts when no guess is of use, on random weights.

    python -m benchmarks.speed.useless

It needs 6 GB of disk and no network. The text is sampled, so that lookup finds no loop to copy.
"""

import os
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.speed.families import CONTEXT, SHAPES, write_model
from benchmarks.speed.shapes import QWEN3_4B, save_paper_drafter
from benchmarks.speed.turns import decode_by_turns
from blockdraft.api.source import Source
from blockdraft.backends.native.drafter import NativeDrafter
from blockdraft.backends.native.precision import Precision
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.target import NativeTarget
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.engine.loop import Engine
from blockdraft.engine.propose.sources.block import BlockSource
from blockdraft.engine.propose.speculation import TreeProposer, free_sources
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import Sampling

SHAPE, TOKENS = "Qwen3-30B-A3B, 12 layers", 768
# The model keeps a quarter of its layers, so the drafter has two in place of five.
DECODER = QWEN3_4B | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 12}
DRAFTER = {"num_hidden_layers": 2}


def main():
    os.environ["BLOCKDRAFT_CACHE"] = ""  # These weights will not be loaded again.
    with tempfile.TemporaryDirectory() as name:
        write_model(path := Path(name, "random.gguf"), *SHAPES[SHAPE])
        checkpoint = Source(path).checkpoint()
        target = NativeTarget(checkpoint, Runtime(), Precision.choose(checkpoint))
        save_paper_drafter(folder := Path(name, "drafter"), DECODER, DRAFTER)
        drafter = NativeDrafter(DrafterCheckpoint(folder), target)
        proposer = TreeProposer([*free_sources(), BlockSource(drafter)])
        engines = Engine(target), Engine(target, proposer)
        request = Request(range(CONTEXT), TOKENS, Sampling(1, seed=0))
        ([plain], base), ([job], seconds) = decode_by_turns(engines, [request])
    assert job.tokens == plain.tokens and len(job.output) == TOKENS
    tables.header("Shape", "Guesses", "Accepted", "Speed over plain")
    tables.row(SHAPE, job.guesses, plain.steps - job.steps, f"{base / seconds:.2f}×")


if __name__ == "__main__":
    main()

"""The native back end on random weights in the shape of Qwen3-4B and its drafter.

    python -m benchmarks.speed.large

It needs 10 GB of disk and of memory, and no network.
"""

import os
import resource
import tempfile
from pathlib import Path

from benchmarks.speed.shapes import QWEN3_4B, draft_seconds, random_tensors, save_paper_drafter
from blockdraft.backends.native.drafter import NativeDrafter
from blockdraft.backends.native.precision import Precision
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.target import NativeTarget
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.evaluation.bench.rows import pass_seconds
from blockdraft.files import write_json
from blockdraft.formats.fields import Fields
from blockdraft.formats.safetensors import WEIGHTS, save_tensors
from blockdraft.models.checkpoint import TargetCheckpoint
from blockdraft.models.families.qwen import describe_qwen3
from blockdraft.models.spec import HEAD


def main():
    os.environ["BLOCKDRAFT_CACHE"] = ""  # These weights will not be loaded again.
    with tempfile.TemporaryDirectory() as name:
        folder, shapes = Path(name), describe_qwen3(Fields(QWEN3_4B, "the benchmark")).shapes()
        del shapes[HEAD]  # It is tied.
        write_json(folder / "config.json", QWEN3_4B)
        save_tensors(folder / WEIGHTS, random_tensors(shapes))
        save_paper_drafter(folder / "drafter", QWEN3_4B)
        checkpoints = TargetCheckpoint("random", folder), DrafterCheckpoint(folder / "drafter")
        target = NativeTarget(checkpoints[0], Runtime(), Precision.choose(checkpoints[0]))
        drafter = NativeDrafter(checkpoints[1], target)

    weights = target.precision.packed_bytes(checkpoints[0], target.runtime)
    weights += checkpoints[1].tensors.nbytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"weights {weights / 1e9:.2f} GB, peak memory {peak / weights:.2f}× that")
    draft = draft_seconds(target, drafter, repeats=3, context=16)
    costs = pass_seconds(target, rows=(1, 3, 5, 16), repeats=3)
    print(f"draft: {draft * 1000:.0f} ms, {draft / costs[1]:.2f} of a pass")
    for rows, seconds in costs.items():
        print(
            f"{rows} rows: {seconds * 1000:.0f} ms, {seconds / costs[1]:.2f}×; "
            f"drafting breaks even at tau {(seconds + draft) / costs[1]:.2f}"
        )


if __name__ == "__main__":
    main()

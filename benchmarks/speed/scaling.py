"""How the native passes speed up with threads, on random 4-bit weights in published shapes.

    python -m benchmarks.speed.scaling [--threads 1 2 4 8 16]

It needs 3 GB of disk and no network.
"""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import tables
from benchmarks.speed.families import CONTEXT, SHAPES, write_model
from benchmarks.speed.roofline import scanned_bytes
from blockdraft.api.source import Source
from blockdraft.backends.native.precision import Precision
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.target import NativeTarget
from blockdraft.evaluation.bench.rows import pass_seconds
from blockdraft.system import default_threads, processor_name

ROWS = (1, 4, 8, 16)
LARGE = SHAPES["Qwen3-4B"][0]
SMALL = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
CONFIGS = {"Qwen3-4B": LARGE, "Qwen3-0.6B": LARGE | SMALL | {"num_attention_heads": 16}}


def cells(checkpoint, threads):
    runtime, precision = Runtime(threads), Precision.choose(checkpoint)
    target = NativeTarget(checkpoint, runtime, precision)
    seconds = pass_seconds(target, CONTEXT, ROWS, repeats=7)
    read = precision.packed_bytes(checkpoint, runtime) + target.cache_bytes(CONTEXT)
    yield f"{seconds[1] * 1000:.1f} ms"
    yield from (f"{x / 1e9:.0f}" for x in (read / seconds[1], scanned_bytes(threads)))
    yield from (f"{seconds[rows] / seconds[1]:.2f}" for rows in ROWS[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    most = default_threads()
    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    parser.add_argument("--threads", type=int, nargs="+", default=counts)
    options = parser.parse_args()
    os.environ["BLOCKDRAFT_CACHE"] = ""  # These weights will not be loaded again.
    print(f"{processor_name()}, {Runtime(1).kernels.name} kernels\n")
    speeds = "One token", "It reads, GB/s", "NumPy reads, GB/s"
    costs = (f"{x} tokens" for x in ROWS[1:])
    tables.header("Shape", "Threads", *speeds, *costs)
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_model(path := Path(folder, "random.gguf"), config, {})
            for threads in options.threads:
                tables.row(name, threads, *cells(Source(path).checkpoint(), threads))


if __name__ == "__main__":
    main()

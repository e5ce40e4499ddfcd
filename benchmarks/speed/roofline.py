"""The native passes beside this machine's peaks, at long context, and two instances at once.

python -m benchmarks.speed.roofline [MODEL...]
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.backends.native.runtime import default_threads
from blockdraft.evaluation.bench.rows import pass_seconds
from blockdraft.formats.hub import locate
from blockdraft.formats.safetensors import Tensors

CONTEXT, PREFILL_ROWS = 200, 192


def fastest(work, repeats=5):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def peak_bytes():
    """Every thread scans a gigabyte of its own."""
    arrays = [np.ones(1 << 28, np.float32) for _ in range(default_threads())]
    with ThreadPoolExecutor(len(arrays)) as pool:
        return sum(x.nbytes for x in arrays) / fastest(lambda: list(pool.map(np.max, arrays)))


def peak_flops():
    x = np.ones((2048, 2048), np.float32)
    flops = 2 * len(x) ** 3 / fastest(lambda: x @ x)
    time.sleep(1)  # BLAS's threads spin for a while.
    return flops


def speeds(instances):
    command = [sys.executable, "-m", "blockdraft", "generate", "--json", "--max-tokens", "400"]
    command.append("Explain in detail how a bicycle works.")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(command, **pipes) for _ in range(instances)]
    answers = [json.loads(process.communicate()[0]) for process in processes]
    return [len(answer["token_ids"]) / answer["decode_seconds"] for answer in answers]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL])
    names = parser.parse_args().models
    bandwidth, flops = peak_bytes(), peak_flops()
    print(f"peaks: a scan reads {bandwidth / 1e9:.1f} GB/s; BLAS does {flops / 1e9:.0f} GFLOP/s")
    for name in names:
        weights = Tensors(locate(name)).elements
        for quantize, weight_bytes in ((None, 2), ("int8", 34 / 32)):
            target = Model.load(name, Placement("native", quantize=quantize)).target
            seconds = pass_seconds(target, CONTEXT, (1, 5, 8), repeats=9)
            read = (weights * weight_bytes + CONTEXT * target.cache_bytes_per_token) / seconds[1]
            prefill = pass_seconds(target, 1, [PREFILL_ROWS], repeats=2)[PREFILL_ROWS]
            print(
                f"{name}, {quantize or '16-bit'}: a row {seconds[1] * 1000:.1f} ms, "
                f"{read / 1e9:.1f} GB/s ({read / bandwidth:.0%}); "
                f"5 rows {seconds[5] / seconds[1]:.2f}×, 8 rows {seconds[8] / seconds[1]:.2f}×; "
                f"{PREFILL_ROWS} rows {2 * weights * PREFILL_ROWS / prefill / 1e9:.0f} GFLOP/s",
                flush=True,
            )
            if name == DEFAULT_MODEL:
                seconds = pass_seconds(target, 4000, (1, 5))
                print(f"  at context 4,000, 5 rows cost {seconds[5] / seconds[1]:.2f}× one")
    (alone,) = speeds(1)
    print(
        "two instances:", ", ".join(f"{speed / alone:.0%}" for speed in speeds(2)), "of one alone"
    )


if __name__ == "__main__":
    main()

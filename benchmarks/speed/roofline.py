"""The native passes beside this machine's bandwidth, and two instances at once.

python -m benchmarks.speed.roofline [MODEL...] [--quantize int8] [--balance]
"""

import argparse
import json
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import tables
from blockdraft._kernels import supported_kernels
from blockdraft.api.loading import DEFAULT_MODEL
from blockdraft.api.source import Source
from blockdraft.backends.native.precision import Precision
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.target import NativeTarget
from blockdraft.evaluation.bench.rows import pass_seconds

CONTEXT, ROWS = 200, (1, 2, 4, 6, 8, 16)
THREADS = (8, 16, 64)


def fastest(work, repeats=5):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def scanned_bytes(threads):
    """In a second, as every thread scans a gigabyte of its own. Prefetching can beat it."""
    arrays = [np.ones(1 << 28, np.float32) for _ in range(threads)]
    with ThreadPoolExecutor(len(arrays)) as pool:
        return sum(x.nbytes for x in arrays) / fastest(lambda: list(pool.map(np.max, arrays)))


def pass_costs(target, size, context):
    """The cells of a row, for weights of so many bytes."""
    before = scanned_bytes(target.runtime.threads)
    seconds = pass_seconds(target, context, ROWS, repeats=11)
    bandwidth = max(before, scanned_bytes(target.runtime.threads))
    read = (size + target.cache_bytes(context)) / seconds[1]
    yield f"{seconds[1] * 1000:.1f} ms"
    yield from (f"{x / 1e9:.0f}" for x in (read, bandwidth))
    yield from (f"{seconds[rows] / seconds[1]:.2f}×" for rows in ROWS[1:])


def print_balance(target):
    """Each phase's work as a share of what the threads could do while the largest share is done."""
    cache = target.new_cache(0)
    tables.header("Context", "Rows", "Phase", *(f"{x} threads" for x in THREADS))
    for cache.length, rows in ((CONTEXT, 1), (CONTEXT, 8), (4000, 1)):
        worst = defaultdict(dict)
        for threads in THREADS:
            for name, units, shares in target.plan(cache, rows, threads):
                balance = units / threads / -(-units // shares)
                worst[name][threads] = min(balance, worst[name].get(threads, 1))
        for name, balances in worst.items():
            cells = (f"{balances[x]:.0%}" if x in balances else "" for x in THREADS)
            tables.row(cache.length, rows, name, *cells)


def speeds(instances):
    command = [sys.executable, "-m", "blockdraft", "generate", "--json", "--max-tokens", "400"]
    command.append("Explain in detail how a bicycle works.")
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    processes = [subprocess.Popen(command, **pipes) for _ in range(instances)]
    answers = [json.loads(process.communicate()[0]) for process in processes]
    return [len(answer["token_ids"]) / answer["decode_seconds"] for answer in answers]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[DEFAULT_MODEL])
    parser.add_argument("--quantize")
    parser.add_argument("--contexts", type=int, nargs="+", default=[CONTEXT])
    names = [each.name for each in supported_kernels()]
    parser.add_argument("--kernels", choices=names, default=names[0])
    parser.add_argument("--instances", action="store_true", help="also run two at once")
    parser.add_argument("--balance", action="store_true", help="also share out each phase")
    options = parser.parse_args()
    kernels = {each.name: each for each in supported_kernels()}[options.kernels]
    costs = (f"{x} tokens" for x in ROWS[1:])
    tables.header("Model", "Context", "One token", "It reads, GB/s", "NumPy reads, GB/s", *costs)
    for name in options.models:
        checkpoint = Source(name).checkpoint()
        precision = Precision.choose(checkpoint, options.quantize)
        target = NativeTarget(checkpoint, Runtime(kernels=kernels), precision)
        size = precision.packed_bytes(checkpoint, target.runtime)
        for context in options.contexts:
            title = f"{Path(name).name}, {size / 1e6:.0f} MB"
            tables.row(title, context, *pass_costs(target, size, context))
    if options.balance:
        print()
        print_balance(target)
    if options.instances:
        (alone,) = speeds(1)
        print("two instances:", ", ".join(f"{x / alone:.0%}" for x in speeds(2)), "of one alone")


if __name__ == "__main__":
    main()

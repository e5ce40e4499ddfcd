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

import numpy as np

from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.evaluation.bench.rows import pass_seconds
from blockdraft.system import default_threads

CONTEXT, ROWS = 200, (1, 2, 3, 4, 5, 6, 8)
THREADS = (8, 16, 64)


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


def print_balance(target):
    """Each phase's work as a share of what the threads could do while the largest share is done."""
    cache = target.new_cache(0)
    print("| Context | Rows | Phase |", " | ".join(f"{x} threads" for x in THREADS), "|")
    print("|---" * (3 + len(THREADS)) + "|")
    for cache.length, rows in ((CONTEXT, 1), (CONTEXT, 8), (4000, 1)):
        worst = defaultdict(dict)
        for threads in THREADS:
            for name, units, shares in target.plan(cache, rows, threads):
                balance = units / threads / -(-units // shares)
                worst[name][threads] = min(balance, worst[name].get(threads, 1))
        for name, balances in worst.items():
            cells = (f"{balances[x]:.0%}" if x in balances else "" for x in THREADS)
            print(f"| {cache.length} | {rows} | {name} |", " | ".join(cells), "|")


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
    parser.add_argument("--quantize")
    parser.add_argument("--instances", action="store_true", help="also run two at once")
    parser.add_argument("--balance", action="store_true", help="also share out each phase")
    options = parser.parse_args()
    for name in options.models:
        target = Model.load(name, Placement("native", quantize=options.quantize)).target
        before = peak_bytes()
        seconds = pass_seconds(target, CONTEXT, ROWS, repeats=21)
        bandwidth = max(before, peak_bytes())
        size = target.precision.packed_bytes(target.checkpoint, target.runtime)
        read = (size + CONTEXT * target.cache_bytes_per_token) / seconds[1]
        print(
            f"{name}, {size / 1e6:.0f} MB: a row takes {seconds[1] * 1000:.1f} ms, and reads "
            f"{read / 1e9:.1f} GB/s, {read / bandwidth:.0%} of a scan's {bandwidth / 1e9:.1f};",
            ", ".join(f"{rows} rows {seconds[rows] / seconds[1]:.2f}×" for rows in ROWS[1:]),
            flush=True,
        )
        if options.balance:
            print_balance(target)
    if options.instances:
        (alone,) = speeds(1)
        print("two instances:", ", ".join(f"{x / alone:.0%}" for x in speeds(2)), "of one alone")


if __name__ == "__main__":
    main()

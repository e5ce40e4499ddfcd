"""Our plain decoding against transformers, and start-up time and peak memory.

python -m benchmarks.speed.baselines PROMPTS
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial

from blockdraft.api.generation import Generator
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.request import Request
from blockdraft.formats.hub import locate
from blockdraft.text.prompts.reader import read_prompts


def launch():
    """Seconds until the first byte of the answer, and peak megabytes."""
    command = [sys.executable, "-m", "blockdraft", "generate", "Why is the sky blue?"]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    process.stdout.read(1)
    seconds = time.perf_counter() - started
    process.stdout.read()
    return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6


def ours(model, prompt, count):
    return Generator(model, Proposer()).complete(Request(prompt, count + 1)).decode_seconds


def in_transformers(model, prompt, count):
    import torch

    times = []
    with model.register_forward_hook(lambda *_: times.append(time.perf_counter())):
        model.generate(torch.tensor([prompt]), max_new_tokens=count + 1, min_new_tokens=count + 1)
    return times[-1] - times[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("--limit", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()

    # First, because a child's peak memory starts from its parent's.
    seconds, megabytes = zip(*(launch() for _ in range(3)), strict=True)
    print(f"launch to first token {statistics.median(seconds):.2f} s, peak {max(megabytes):.0f} MB")

    import transformers

    model, folder = Model.load(DEFAULT_MODEL, Placement("native")), locate(DEFAULT_MODEL)
    engines = {"blockdraft, plain": partial(ours, model)}
    for dtype in ("float32", "bfloat16"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        engines[f"transformers, {dtype}"] = partial(in_transformers, loaded)
    prompts = read_prompts(options.prompts).prompts[: options.limit]
    spent = dict.fromkeys(engines, 0.0)
    for prompt in prompts:
        for name, engine in engines.items():
            spent[name] += engine(model.tokenizer.encode(prompt), options.tokens)
    for name, total in spent.items():
        rate, ratio = len(prompts) * options.tokens / total, total / spent["blockdraft, plain"]
        print(f"{name}: {rate:.1f} tokens/s; ours is {ratio:.2f}×")


if __name__ == "__main__":
    main()

"""Decoding and prefill beside llama.cpp on the same file, interleaved prompt by prompt.

    python -m benchmarks.rivals.decoding PROMPTS... --gguf FILE --llama-cpp BINARIES

llama.cpp runs with flash attention on and off, and each figure takes the faster.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.rivals.llama_cpp import complete, serving
from blockdraft.api.generation import Generator
from blockdraft.api.loading import Model, Placement
from blockdraft.engine.request import Request
from blockdraft.text.loops import is_loop
from blockdraft.text.prompts.reader import read_prompts

TOKENS_AFTER_LONG_PROMPT = 24


def ours(generator, prompt, max_tokens, may_end=True):
    """The tokens, and the seconds of prefill and of decoding."""
    ends = generator.model.eos_tokens if may_end else frozenset()
    done = generator.complete(Request(prompt, max_tokens, eos_tokens=ends))
    return done.token_ids, done.prefill_seconds, done.decode_seconds


def theirs(url, prompt, max_tokens, may_end=True):
    reply = complete(url, prompt, max_tokens, return_tokens=True, ignore_eos=not may_end)
    return reply["tokens"], *(reply["timings"][f"{x}_ms"] / 1000 for x in ("prompt", "predicted"))


def rate(results):
    """Each engine's own loops are left out."""
    kept = [(len(tokens) - 1, seconds) for tokens, _, seconds in results if not is_loop(tokens)]
    return np.divide(*np.sum(kept, axis=0)) if kept else np.nan


def report(what, rates):
    """`rates` has, for each engine, a speed on each set of prompts."""
    rivals = [own for name, own in rates.items() if name.startswith("llama.cpp")]
    best = max(rivals, key=np.nanmean)
    for name, own in rates.items():
        ratio = np.nanmean(np.divide(own, best))
        print(f"{what}, {name}: {np.nanmean(own):.1f} tokens/s, {ratio:.2f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*")
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--model", help="what blockdraft runs, if not the same file")
    parser.add_argument("--quantize")
    parser.add_argument("--drafters", nargs="*", default=["auto"], help="beside plain decoding")
    parser.add_argument("--flash-attention", nargs="+", default=["on", "off"])
    parser.add_argument("--limit", type=int, default=4, help="prompts from each file")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--prefill", type=int, nargs="*", default=[512, 4000], help="lengths")
    parser.add_argument("--system", help="a system message, in place of the template's own")
    options = parser.parse_args()

    model = Model.load(options.model or options.gguf, Placement(quantize=options.quantize))
    plain = {"plain": partial(ours, Generator(model, model.proposer("none")))}
    drafted = {x: partial(ours, Generator(model, model.proposer(x))) for x in options.drafters}
    opening = [{"role": "system", "content": options.system}] if options.system else []
    sets = [read_prompts(file).prompts[: options.limit] for file in options.prompts]
    sets = [[model.tokenizer.encode([*opening, *x]) for x in prompts] for prompts in sets]

    with ExitStack() as stack:
        command = [options.llama_cpp / "llama-server", "-m", options.gguf, "-np", 1]
        command += ["-c", max([2048, *options.prefill]) + 512, "--cache-ram", 0]
        command += ["-t", model.target.runtime.threads]
        for setting in options.flash_attention:
            url, _ = stack.enter_context(serving(*command, "-fa", setting))
            plain[f"llama.cpp -fa {setting}"] = partial(theirs, url)
        engines = drafted | plain
        for run in engines.values():
            run([100, 200, 300], 4, may_end=False)

        rates = {name: [] for name in engines}
        for prompts in sets:
            results = [{n: run(p, options.tokens) for n, run in engines.items()} for p in prompts]
            assert all(each[x][0] == each["plain"][0] for each in results for x in drafted)
            for name in engines:
                rates[name].append(rate(result[name] for result in results))
        if sets:
            report("decoding", rates)

        for length in options.prefill:
            prompt = np.random.default_rng(0).integers(100, 20_000, length).tolist()
            runs = {n: run(prompt, TOKENS_AFTER_LONG_PROMPT, False) for n, run in plain.items()}
            report(f"prefill of {length}", {n: [length / x[1]] for n, x in runs.items()})
            report(
                f"decoding after {length}", {n: [(len(x[0]) - 1) / x[2]] for n, x in runs.items()}
            )


if __name__ == "__main__":
    main()

"""Decoding and prefill beside llama.cpp, interleaved prompt by prompt.

    python -m benchmarks.rivals.decoding PROMPTS... --llama-cpp BINARIES [--model MODEL]

Each of llama.cpp's types first tries flash attention on and off, and keeps the faster.
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.rivals.llama_cpp import complete, quantized, serving, write_gguf
from blockdraft.api.generation import Generator
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.engine.request import Request
from blockdraft.formats.hub import locate
from blockdraft.text.loops import is_loop
from blockdraft.text.prompts.reader import read_prompts

LONG_PROMPT = np.random.default_rng(0).integers(100, 20_000, 2000).tolist()


def ours(generator, prompt, max_tokens):
    """The tokens, and the seconds of prefill and of decoding."""
    done = generator.complete(Request(prompt, max_tokens, eos_tokens=generator.model.eos_tokens))
    return done.token_ids, done.prefill_seconds, done.decode_seconds


def theirs(url, prompt, max_tokens):
    reply = complete(url, prompt, max_tokens, return_tokens=True)
    return reply["tokens"], *(reply["timings"][f"{x}_ms"] / 1000 for x in ("prompt", "predicted"))


def rate(results):
    """Each engine's own loops are left out."""
    kept = [(len(tokens) - 1, seconds) for tokens, _, seconds in results if not is_loop(tokens)]
    return np.divide(*np.sum(kept, axis=0)) if kept else np.nan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="the folder of its programs")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--types", nargs="+", default=["F16", "Q8_0", "Q4_0"])
    parser.add_argument("--limit", type=int, default=4, help="prompts from each file")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--prefill", type=int, default=len(LONG_PROMPT), help="tokens")
    parser.add_argument(
        "--brief", action="store_true", help="only our default against their plain decoding"
    )
    options = parser.parse_args()

    engines, prefillers = {}, {}
    for name, quantize in {"16-bit": None, "int8": "int8"}.items():
        if quantize and options.types == ["F16"]:
            continue
        model = Model.load(options.model, Placement("native", quantize=quantize))
        prefillers[name] = [plain := partial(ours, Generator(model, model.proposer("none")))]
        if not options.brief:
            engines[f"{name}, plain"] = plain
        engines[f"{name}, default"] = partial(ours, Generator(model, model.proposer("auto")))
    sets = [read_prompts(file).prompts[: options.limit] for file in options.prompts]
    sets = [[model.tokenizer.encode(prompt) for prompt in prompts] for prompts in sets]

    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "F16.gguf"
        write_gguf(locate(options.model), path)

        def server(file, *flags):
            command = [options.llama_cpp / "llama-server", "-m", file, "-np", 1, "-c", 2560]
            command += ["-t", model.target.runtime.threads, "--cache-ram", 0, *flags]
            return partial(theirs, stack.enter_context(serving(*command))[0])

        for kind in options.types:
            file = quantized(options.llama_cpp, path, kind)
            servers = {flash: server(file, "-fa", flash) for flash in ("on", "off")}
            best = max(servers, key=lambda x: max(rate([servers[x](sets[0][0], 32)]) for _ in "12"))
            engines[f"llama.cpp {kind}"], prefillers[kind] = servers[best], servers.values()
            if kind != "Q4_0" and not options.brief:
                speculating = server(file, "-fa", best, "--spec-type", "ngram-simple")
                engines[f"llama.cpp {kind}, ngram-simple"] = speculating

        rates = {name: [] for name in engines}
        for prompts in sets:
            results = [{n: run(p, options.tokens) for n, run in engines.items()} for p in prompts]
            for name in engines:
                rates[name].append(rate(result[name] for result in results))
        for name, own in rates.items():
            ratios = [
                f"{np.nanmean(np.divide(own, rates[f'llama.cpp {kind}'])):.2f}× {kind}"
                for kind in options.types
            ]
            speed = fmean(x for x in own if np.isfinite(x))
            print(f"{name}: {speed:.1f} tokens/s; {', '.join(ratios)}", flush=True)
        for name, runs in prefillers.items():
            prompt = LONG_PROMPT[: options.prefill]
            seconds = min(run(prompt, 1)[1] for run in runs)
            print(f"prefill, {name}: {len(prompt) / seconds:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()

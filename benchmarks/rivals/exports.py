"""A GGUF export in llama-server, against `--paper` here on the same answers.

    python -m benchmarks.rivals.exports PROMPTS... --gguf FILE --llama-server PATH

It needs a llama.cpp with DFlash. Our side gets the same, possibly narrower, shortlist.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import gguf

from benchmarks.rivals.llama_cpp import complete, serving
from blockdraft.api.generation import Generator
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.cli import run
from blockdraft.engine.propose.chain import ChainProposer
from blockdraft.engine.request import Request
from blockdraft.text.prompts.reader import read_prompts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True, help="the default model, in 16 bits")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--limit", type=int, default=2, help="prompts from each file")
    parser.add_argument("--tokens", type=int, default=96)
    options = parser.parse_args()
    model = Model.load(DEFAULT_MODEL, Placement("native"))
    checkpoint = model.find_drafter(options.drafter)
    prompts = [p for file in options.prompts for p in read_prompts(file).prompts[: options.limit]]

    with tempfile.TemporaryDirectory() as name:
        target, drafter = options.gguf, Path(name) / "drafter.gguf"
        run(["export", options.drafter, "--format", "gguf", "--out", str(drafter)])
        variants, kind = {"--paper": checkpoint}, "draft-dflash"
        if top_k := gguf.GGUFReader(drafter).get_field("dflash.selector_top_k"):
            own = checkpoint.fields.section("dflash_config") | {"selector_top_k": top_k.contents()}
            narrow = checkpoint.edited(checkpoint.fields.values | {"dflash_config": own})
            variants, kind = variants | {"--paper, same shortlist": narrow}, "draft-dflash2"
        generators = {
            name: Generator(model, ChainProposer(model.drafting.drafter(each.as_in_paper())))
            for name, each in variants.items()
        }
        command = [options.llama_server, "-m", target, "-md", drafter, "--spec-type", kind]
        command += ["--spec-draft-n-max", checkpoint.config.block_size - 1, "--spec-draft-p-min", 0]
        command += ["-np", 1, "-c", 2048, "-t", model.target.runtime.threads]
        passes, tokens, same = Counter(), 0, 0
        with serving(*command) as (url, _):
            for prompt in map(model.tokenizer.encode, prompts):
                reply = complete(url, prompt, options.tokens, return_tokens=True)
                request = Request(prompt, options.tokens, eos_tokens=model.eos_tokens)
                ours = {name: generator.complete(request) for name, generator in generators.items()}
                if reply["tokens"] == ours["--paper"].token_ids:
                    same, tokens = same + 1, tokens + len(reply["tokens"]) - 1
                    passes.update({name: done.steps for name, done in ours.items()})
                    accepted = reply["timings"]["draft_n_accepted"]
                    passes["llama-server"] += len(reply["tokens"]) - 1 - accepted
    print(f"on the {same} of {len(prompts)} prompts with the same answer:")
    for name, count in passes.items():
        print(f"{name}: tau {tokens / count:.3f}")


if __name__ == "__main__":
    main()

"""The PyTorch back end against the authors' `dflash` package, on one CPU and checkpoint.

blockdraft export auto --out DRAFTER
python -m benchmarks.rivals.authors DRAFTER PROMPTS...
"""

import argparse
import time
from collections import Counter
from functools import partial

import dflash.model
import torch

from blockdraft.api.generation import Generator
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.api.options import build_request
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.text.prompts.reader import read_prompts


def theirs(drafter, target, block_size, request):
    prompt = torch.tensor([request.prompt], device=target.device)
    stop = list(request.eos_tokens) or None  # Even an empty list costs a check in each step.
    result = dflash.model.dflash_generate(
        drafter, target, prompt, request.max_tokens, stop, block_size=block_size, return_stats=True
    )
    seconds = result.time_per_output_token * result.num_output_tokens
    return result.output_ids[0, len(request.prompt) :].tolist(), result.acceptance_lengths, seconds


def ours(generator, request):
    chunks = []
    generator.submit(request, chunks.append)
    while generator.engine.jobs:
        generator.step()
    done = chunks[-1].completion
    return done.token_ids, [len(chunk.token_ids) for chunk in chunks[1:]], done.decode_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafter")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--limit", type=int, default=1, help="prompts from each file")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()

    dflash.model._cuda_time = time.perf_counter  # It would wait for a GPU.
    model, path = Model.load(DEFAULT_MODEL, Placement("torch", "cpu")), options.drafter
    kind = getattr(dflash.model, DrafterCheckpoint(path).fields.values["architectures"][0])
    package = partial(theirs, kind.from_pretrained(path, dtype=torch.float32), model.target.model)
    modes = {
        "authors, plain": partial(package, 1),
        "ours, plain": partial(ours, Generator(model, model.proposer("none"))),
        "authors, drafted": partial(package, None),
        "ours, --paper": partial(ours, Generator(model, model.proposer(path, paper=True))),
        "ours, default": partial(ours, Generator(model, model.proposer(path))),
    }
    prompts = [p for file in options.prompts for p in read_prompts(file).prompts[: options.limit]]
    tokens, steps, seconds, same_text, same_lengths = Counter(), Counter(), Counter(), 0, 0
    for prompt in prompts:
        request = build_request(model, prompt, {"max_tokens": options.tokens})
        results = {name: run(request) for name, run in modes.items()}
        for name, (_, lengths, spent) in results.items():
            tokens[name] += sum(lengths)
            steps[name] += len(lengths)
            seconds[name] += spent
        same_text += len({tuple(result[0]) for result in results.values()}) == 1
        # Their last blocks shrink to the tokens left, which changes those blocks' guesses.
        early = results["authors, drafted"][1][:-4]
        same_lengths += early == results["ours, --paper"][1][: len(early)]
    for name in modes:
        rate, tau = tokens[name] / seconds[name], tokens[name] / steps[name]
        print(f"{name}: {rate:.1f} tokens/s, tau {tau:.3f}")
    print(f"of {len(prompts)} prompts: same text {same_text}, same accepted lengths {same_lengths}")


if __name__ == "__main__":
    main()

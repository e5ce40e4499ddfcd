"""What each source of draft tokens gains, with all of them taking turns step by step.

    python -m benchmarks.speed.sources PROMPTS... --model MODEL [--modes MODE...]

Each prompt is prefilled once for all modes. A draft model's own reading of it counts as decoding;
as on a server, it may reuse a system prompt.
A cell has the speed-up over the first mode, and τ. `drafter` and `draft_model` include lookup.
"""

import argparse
from statistics import fmean

import numpy as np

from benchmarks import tables
from benchmarks.speed.turns import decode_by_turns
from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.api.options import Options
from blockdraft.engine.loop import Engine
from blockdraft.engine.prefixes import PrefixCache
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.request import Request
from blockdraft.evaluation.bench.suites import load_suites, request_of
from blockdraft.text.loops import is_loop

MODES = ("none", "lookup", "drafter", "draft_model", "auto")


class Prompts(PrefixCache):
    """Keeps prompts, and no mode's answer."""

    def keeps(self, request):
        return request.max_tokens == 1

    def store(self, job):
        if self.keeps(job.request):
            super().store(job)


def measure(target, proposers, prompts, requests):
    """For each mode, the tokens after the first, their passes and their seconds."""
    reader = next((Proposer(x.taps, x.window) for x in proposers if x.taps), None)
    for request in requests:
        decode_by_turns([Engine(target, reader, prompts)], [Request(request.prompt, 1)])
    results = decode_by_turns([Engine(target, x, prompts) for x in proposers], requests)
    outputs = [[job.output for job in jobs] for jobs, _ in results]
    assert all(output == outputs[0] for output in outputs), "a text differs"
    if len(requests) == 1 and is_loop(outputs[0][0]):
        return None
    tokens = sum(len(output) - 1 for output in outputs[0])
    return [(tokens, sum(job.steps for job in jobs), seconds) for jobs, seconds in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", required=True)
    parser.add_argument("--quantize")
    parser.add_argument("--draft-model", default=DEFAULT_MODEL)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--limit", type=int, default=6, help="prompts from each file")
    parser.add_argument("--max-tokens", type=int, default=192)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--thinking", action="store_true")
    parser.add_argument("--clients", type=int, default=1, help="requests at a time")
    options = parser.parse_args()
    model = Model.load(options.model, Placement("native", quantize=options.quantize))
    names = {"draft_model": options.draft_model}
    if trained := "drafter" in options.modes and model.find_drafter("auto"):
        names["drafter"] = trained.folder
    else:
        options.modes = [mode for mode in options.modes if mode != "drafter"]
    proposers = [model.proposer(names.get(mode, mode)) for mode in options.modes]
    asked = Options(max_tokens=options.max_tokens, temperature=options.temperature, seed=0)
    asked["thinking"] = options.thinking if model.tokenizer.has_thinking_switch else None

    tables.header("Set", "Loops", f"{options.modes[0]}, tokens/s", *options.modes[1:])
    prompts, rows = Prompts(4 << 30), []
    for suite in load_suites(options.files, (), options.limit):
        requests = [request_of(model, x, asked) for x in suite.conversations]
        starts = range(0, len(requests), options.clients)
        groups = (requests[start : start + options.clients] for start in starts)
        results = [measure(model.target, proposers, prompts, group) for group in groups]
        totals = np.sum([*filter(None, results)], axis=0).tolist()
        if not totals:
            print(f"| {suite.name}: every answer looped |")
            continue
        (tokens, _, base), *others = totals
        rows.append([(base / seconds, tokens / steps) for _, steps, seconds in others])
        tables.row(suite.name, results.count(None), f"{tokens / base:.1f}", *map(cell, rows[-1]))
    means = [map(fmean, zip(*column, strict=True)) for column in zip(*rows, strict=True)]
    tables.row("Mean", "", "", *map(cell, means))


def cell(result):
    return "{:.2f}× ({:.2f})".format(*result)


if __name__ == "__main__":
    main()

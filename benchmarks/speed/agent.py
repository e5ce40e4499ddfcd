"""A coding agent's five turns, replayed against blockdraft and llama-server on one GGUF file.

python -m benchmarks.speed.agent FILE.gguf --llama-server PATH

Each turn sends the recorded history, whatever the server answered before, so both get the same
requests. The servers run one at a time, and start afresh for each round.
"""

import argparse
import json
import shlex
import sys
import time
from collections import defaultdict
from typing import NamedTuple

from benchmarks.rivals.llama_cpp import post, serving

SYSTEM = (
    "You are a coding agent in a Python repository. Use the tools to look at files, change them "
    "and run the tests. Make the smallest change that solves the task, then say what you did."
)
TASK = "The tests in tests/test_basket.py fail. Find the cause and fix it."
TOOLS = {
    "run_tests": ("Run a test file with pytest.", "path"),
    "read_file": ("Return the text of a file.", "path"),
    "write_file": ("Replace the whole text of a file.", "path", "content"),
}
SOURCE = '''\
from dataclasses import dataclass, field


@dataclass
class Basket:
    prices: dict[str, int]
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, item: str, count: int = 1) -> None:
        if item not in self.prices:
            raise KeyError(f"unknown item: {item}")
        self.counts[item] = count

    def remove(self, item: str) -> None:
        self.counts.pop(item, None)

    def total(self, discount: float = 0.0) -> int:
        """The price in cents, after a discount between 0 and 1."""
        full = sum(self.prices[item] * count for item, count in self.counts.items())
        return round(full * (1 - discount))
'''
FAILURE = """\
    def test_adding_twice_counts_both():
        basket = Basket({"apple": 40})
        basket.add("apple")
        basket.add("apple", 2)
>       assert basket.total() == 120
E       assert 80 == 120

tests/test_basket.py:14: AssertionError (Basket is in shop/basket.py)
1 failed, 3 passed in 0.02s"""
FIXED = SOURCE.replace("[item] = count", "[item] = self.counts.get(item, 0) + count")
STEPS = [
    ("run_tests", {"path": "tests/test_basket.py"}, FAILURE),
    ("read_file", {"path": "shop/basket.py"}, SOURCE),
    ("write_file", {"path": "shop/basket.py", "content": FIXED}, "Wrote shop/basket.py."),
    ("run_tests", {"path": "tests/test_basket.py"}, "4 passed in 0.02s"),
]


def definition(name, description, *fields):
    properties = {field: {"type": "string"} for field in fields}
    parameters = {"type": "object", "properties": properties, "required": fields}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def histories():
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    yield messages
    for number, (name, arguments, result) in enumerate(STEPS):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call0000{number}", "type": "function", "function": function}
        messages = [
            *messages,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
        yield messages


class Turn(NamedTuple):
    first: float  # Seconds until the first token.
    total: float
    tokens: int

    def seconds_for(self, tokens):
        return self.first + (self.total - self.first) * (tokens - 1) / max(self.tokens - 1, 1)


def ask(url, **body):
    body |= {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    started, times = time.perf_counter(), []
    for line in post(f"{url}/v1/chat/completions", body):
        if line.startswith(b"data: {"):
            times.append(time.perf_counter() - started)
            usage = json.loads(line.removeprefix(b"data: ")).get("usage")
    return Turn(times[0], times[-1], usage["completion_tokens"]), usage


def replay(name, url, max_tokens):
    ask(url, messages=[{"role": "user", "content": "Count to ten."}], max_tokens=16)  # A warm-up.
    tools = [definition(tool, *rest) for tool, rest in TOOLS.items()]
    for number, messages in enumerate(histories(), 1):
        turn, usage = ask(url, messages=messages, tools=tools, max_tokens=max_tokens)
        print(
            f"{name}, turn {number}: read {usage['prompt_tokens']} tokens "
            f"({usage['prompt_tokens_details']['cached_tokens']} cached) in {turn.first:.1f} s, "
            f"wrote {turn.tokens} in {turn.total - turn.first:.1f} s",
            flush=True,
        )
        yield turn


def report(ours, theirs):
    """Rounding makes the servers' texts differ, so each turn is also cut to the shorter answer."""
    shorter = [min(a.tokens, b.tokens) for a, b in zip(ours, theirs, strict=True)]
    whole = [sum(turn.total for turn in turns) for turns in (ours, theirs)]
    equal = [sum(map(Turn.seconds_for, turns, shorter)) for turns in (ours, theirs)]
    for label, (a, b) in {"end to end": whole, "at equal lengths": equal}.items():
        print(f"{label}: blockdraft {a:.1f} s, llama-server {b:.1f} s, {b / a:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("--llama-server", required=True, help="its path, and any more flags")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--tokens", type=int, default=320, help="the most in a turn")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    ours = [sys.executable, "-m", "blockdraft", "serve", "--drafter", options.drafter]
    commands = {
        "blockdraft": ours,
        "llama-server": [*shlex.split(options.llama_server), "-c", 8192],
    }
    shared, turns = ["--model", options.gguf, "--threads", options.threads], defaultdict(list)
    for _ in range(options.rounds):
        for name, command in commands.items():
            with serving(*command, *shared) as (url, _):
                turns[name] += replay(name, url, options.tokens)
    report(*turns.values())


if __name__ == "__main__":
    main()

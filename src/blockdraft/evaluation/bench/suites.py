"""What a benchmark asks: the user's files, the paper's sets from the hub, or a few of our own."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

from blockdraft.api.loading import Model
from blockdraft.api.options import Options, build_request
from blockdraft.engine.request import Request
from blockdraft.errors import BlockdraftError
from blockdraft.text.messages import Conversation
from blockdraft.text.prompts.reader import PromptSet, read_prompts
from blockdraft.text.prompts.rows import hub_rows
from blockdraft.text.tokenizer import Tokenizer

Row = dict[str, Any]

# The instructions with which the paper's figures were measured.
_BOXED = "\nPlease reason step by step, and put your final answer within \\boxed{}."
_SOLVE = "Write a solution to the following problem and make sure that it passes the tests:\n"


def _multiple_choice(row: Row) -> list[str]:
    choices = [row["Correct Answer"], *(row[f"Incorrect Answer {n}"] for n in (1, 2, 3))]
    random.Random(row["Question"]).shuffle(choices)
    listed = "".join(f"\n{a}) {text.strip()}" for a, text in zip("ABCD", choices, strict=True))
    return [f"{row['Question']}\n{listed}\n{_BOXED}"]


def _contest(row: Row) -> list[str]:
    starter = f"\n\n```python\n{row['starter_code']}\n```" if row.get("starter_code") else ""
    return [f"Solve this problem in Python.\n\n{row['question_content']}{starter}"]


@dataclass(frozen=True)
class _Source:
    address: str
    turns: Callable[[Row], list[str]]
    file: str | None = None  # Read in place of the data set's own loading script.


PAPER_SETS = {
    "gsm8k": _Source("openai/gsm8k:main@test", lambda row: [row["question"] + _BOXED]),
    "math500": _Source("HuggingFaceH4/MATH-500@test", lambda row: [row["problem"] + _BOXED]),
    "aime25": _Source("MathArena/aime_2025", lambda row: [row["problem"] + _BOXED]),
    "humaneval": _Source(
        "openai/openai_humaneval@test", lambda row: [f"{_SOLVE}```python\n{row['prompt']}\n```"]
    ),
    "mbpp": _Source("google-research-datasets/mbpp:sanitized@test", lambda row: [row["prompt"]]),
    "livecodebench": _Source("livecodebench/code_generation_lite", _contest, "test6.jsonl"),
    "gpqa": _Source("Idavidrein/gpqa:gpqa_diamond", _multiple_choice),
    "mt-bench": _Source("HuggingFaceH4/mt_bench_prompts", lambda row: list(row["prompt"])),
}


@dataclass(frozen=True)
class Suite(PromptSet):
    follow_ups: Sequence[Sequence[str]] = ()  # If any, each prompt's later user turns.


def load_suites(paths: Sequence[str], names: Sequence[str], limit: int) -> list[Suite]:
    """With neither files nor names, the built-in prompts, which a model wrote."""
    if not (paths or names):
        paths = [str(files("blockdraft.evaluation.bench") / "sample.txt")]
    suites = [Suite(**vars(read_prompts(path, limit))) for path in paths]
    return suites + [_paper_set(name, limit) for name in names]


def request_of(model: Model, prompt: Conversation, options: Options) -> Request:
    return build_request(model, prompt.messages, options | Options(tools=prompt.tools))


def lengthened(
    prompt: Conversation, tokens: int, others: Sequence[Conversation], tokenizer: Tokenizer
) -> Conversation:
    """The prompt with other prompts' text before its last turn, up to about so many tokens."""
    filler = tokenizer.encode_text("".join(f"{x.messages[-1]['content']}\n\n" for x in others))
    missing = max(0, tokens - len(tokenizer.encode(prompt.messages, tools=prompt.tools)))
    return prompt.surrounded(tokenizer.decode(list(islice(cycle(filler), missing))).lstrip())


def _paper_set(name: str, limit: int) -> Suite:
    source = PAPER_SETS.get(name.lower().replace("math-", "math"))
    if not source:
        raise BlockdraftError(f"there is no set {name!r}; choose from {', '.join(PAPER_SETS)}")
    try:
        chats = [
            source.turns(row) for _, row in islice(hub_rows(source.address, source.file), limit)
        ]
    except KeyError as error:
        raise BlockdraftError(f"{source.address} no longer has {error}; use --prompts") from error
    prompts = [Conversation([{"role": "user", "content": turns[0]}]) for turns in chats]
    return Suite(name, prompts, [turns[1:] for turns in chats])

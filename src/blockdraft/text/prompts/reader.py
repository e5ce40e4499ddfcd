"""From rows of any common shape to conversations that await the assistant's turn."""

import json
import logging
from collections import Counter
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.text.prompts.rows import file_rows, hub_rows
from blockdraft.text.prompts.tables import MAX_ROW_CHARACTERS, column_name

logger = logging.getLogger(__name__)

Conversation = list[dict[str, str]]

_HUB_PREFIX = "hf:"
# In order of preference.
_COLUMNS = (
    *("messages", "conversations", "conversation", "instruction", "prompt", "prompts"),
    *("question", "problem", "query", "turns", "input", "text"),
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_SAMPLED_ROWS = 100


class _Unusable(Exception):
    pass


@dataclass(frozen=True)
class PromptSet:
    name: str
    prompts: list[Conversation]


def read_prompts(source: str, *, skip_unusable: bool = True) -> PromptSet:
    """Read a file, or a hub data set named `hf:owner/name`. Unusable rows are reported."""
    on_hub = source.startswith(_HUB_PREFIX)
    rows = (
        hub_rows(source.removeprefix(_HUB_PREFIX)) if on_hub else file_rows(Path(source), _COLUMNS)
    )
    first = list(islice(rows, _SAMPLED_ROWS))
    usual = _usual_fields([row for _, row in first])
    prompts, faults = [], []
    for number, row in chain(first, rows):
        try:
            prompts.append(_conversation(row, usual))
        except _Unusable as fault:
            faults.append(f"{source}, row {number}: {fault}")
    if faults and not (prompts and skip_unusable):
        raise BlockdraftError(f"{faults[0]}; mend or remove it ({len(faults)} such in all)")
    if not prompts:
        raise BlockdraftError(f"{source} holds no prompts; give a file that has some")
    if faults:
        logger.warning("skipped %d unusable rows; the first is %s", len(faults), faults[0])
    return PromptSet(Path(source).stem, prompts)


def _usual_fields(rows: list[Any]) -> set[str]:
    """They tell a file's only field from a stray one, such as a logged error."""
    counts = Counter(column_name(key) for row in rows if isinstance(row, dict) for key in row)
    return {name for name, count in counts.items() if name in _COLUMNS or 2 * count > len(rows)}


def _conversation(row: Any, usual: set[str]) -> Conversation:
    messages = _messages(_by_column(row, usual) if isinstance(row, dict) else row)
    while messages and messages[-1]["role"] == "assistant":  # The target writes its own answer.
        messages.pop()
    if not any(m["role"] == "user" and m["content"].strip() for m in messages):
        raise _Unusable("the prompt is empty")
    if sum(len(message["content"]) for message in messages) > MAX_ROW_CHARACTERS:
        raise _Unusable(f"the prompt is over {MAX_ROW_CHARACTERS:,} characters")
    return messages


def _by_column(row: dict[str, Any], usual: set[str]) -> Any:
    cells = {column_name(key): value for key, value in row.items() if value not in (None, "")}
    column = next((name for name in _COLUMNS if name in cells), None)
    if column is None:
        names = [name for name in map(column_name, row) if name != "system"]
        if len(names) != 1 or (usual and names[0] not in usual):
            raise _Unusable("no field such as messages, prompt or instruction holds a prompt")
        column = names[0]
    value = cells.get(column, "")
    if column in _COLUMNS[:3] and isinstance(value, str):  # A table's cell holds it as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise _Unusable(f"{column} is not a list of messages") from error
    if column == "turns" and isinstance(value, list):
        value = value[0] if value else ""
    if column == "instruction" and (extra := cells.get("input") or cells.get("context")):
        value = f"{value}\n\n{extra}"
    if isinstance(system := cells.get("system"), str):
        return [{"role": "system", "content": system}, *_messages(value)]
    return value


def _messages(value: Any) -> Conversation:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise _Unusable("a prompt must be text or a list of messages")
    messages = []
    for turn in value:
        cells = {column_name(key): cell for key, cell in turn.items()}
        role, content = (
            cells.get("role", cells.get("from")),
            cells.get("content", cells.get("value")),
        )
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            texts = [part.get("text") for part in content]
            content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
        if not isinstance(role, str) or not isinstance(content, str):
            raise _Unusable("a message needs a role and a content that are text")
        messages.append({"role": _ROLES.get(role.lower(), role.lower()), "content": content})
    return messages

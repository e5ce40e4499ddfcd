"""From a file or a data set to numbered conversations, as a stream."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.text.messages import Conversation
from blockdraft.text.prompts.layouts import conversation_in
from blockdraft.text.prompts.rows import file_rows, hub_rows

logger = logging.getLogger(__name__)

Row = tuple[Conversation, dict[str, Any]]  # With its columns, as the file has them.

_SAMPLED_ROWS = 100
_SECONDS_BETWEEN_REPORTS = 2


@dataclass(frozen=True)
class PromptSet:
    name: str
    conversations: list[Conversation]

    @property
    def prompts(self) -> list[list[dict[str, Any]]]:
        return [conversation.messages for conversation in self.conversations]


def read_prompts(source: str, limit: int | None = None) -> PromptSet:
    rows = read_rows(source, skip_unusable=True, limit=limit)
    return PromptSet(Path(source).stem, [conversation for conversation, _ in rows])


def read_rows(source: str, *, skip_unusable: bool, limit: int | None = None) -> Iterator[Row]:
    """Read a file, or a hub data set named `hf:owner/name`, and report what is left out."""
    rows = hub_rows(source[3:]) if source.startswith("hf:") else file_rows(Path(source))
    first = list(islice(rows, _SAMPLED_ROWS))
    counts = Counter(name for _, row in first if isinstance(row, dict) for name in row)
    strays = {name for name, count in counts.items() if 2 * count <= len(first)}
    usable, unusable, fault, unused = 0, 0, "", dict[str, None]()
    reported = time.monotonic()
    for number, (line, row) in enumerate(chain(first, rows), 1):
        row = row if isinstance(row, dict) else {"prompt": row}
        try:
            conversation, left_out = conversation_in(row, strays)
        except (BlockdraftError, RecursionError) as error:
            place = f"row {number}" + f" (line {line})" * (line not in (0, number))
            unusable, fault = unusable + 1, fault or f"{source}, {place}: {error}"
            if skip_unusable:
                continue
            break
        unused |= dict.fromkeys(left_out)
        yield conversation, row
        if (usable := usable + 1) == limit:
            break
        if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
            logger.info("%s: read %s rows", source, f"{number:,}")
            reported = time.monotonic()
    if fault and not (usable and skip_unusable):
        raise BlockdraftError(f"{fault}; fix or remove it")
    if not usable:
        raise BlockdraftError(f"{source} holds no prompts; give a file that has some")
    if fault:
        logger.warning("skipped %d unusable rows; the first is %s", unusable, fault)
    if unused:
        logger.info("%s: not sent to the model: %s", source, ", ".join(islice(unused, 20)))

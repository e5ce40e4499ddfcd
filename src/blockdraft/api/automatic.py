"""Fetching and loading what `--drafter auto` has chosen. Nothing here may stop the model."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from blockdraft.backends.memory import require_room
from blockdraft.engine.propose.sources.base import GuessSource
from blockdraft.errors import BlockdraftError, first_line
from blockdraft.formats import hub
from blockdraft.system import available_memory

logger = logging.getLogger(__name__)

_PATIENCE = 1.5  # Seconds, for the hub to show that it can be reached.


class Choice(NamedTuple):
    title: str
    load: Callable[[], GuessSource]
    repo: str | None = None
    memory: int = 0  # Bytes, if they are known beforehand,
    download: int = 0  # for a hub that does not say.


def obtain(choices: Sequence[Choice], *, lookup: bool) -> list[GuessSource]:
    """One line says what will draft, what has to be downloaded, and what is left out."""
    deadline, notes = time.monotonic() + _PATIENCE, []
    missing: dict[Choice, str | None] = {}  # Those that can be had, and the repository to fetch.
    for choice in choices:
        try:
            size = hub.download_size(choice.repo, deadline) if choice.repo else None
            require_room(choice.title, choice.memory or size or 0, available_memory())
        except BlockdraftError as error:
            notes.append(str(error).rpartition("; ")[0])  # Its remedy is for a named model.
            continue
        missing[choice] = None if size is None else choice.repo
        if size is not None:
            notes.append(f"downloading {choice.repo} once{_megabytes(size or choice.download)}")
    if titles := [choice.title for choice in missing] + ["lookup"] * lookup:
        logger.info("drafting with %s", "; ".join([_listed(titles), *notes]))

    sources = []
    for choice, repo in missing.items():
        try:
            if repo:
                hub.download(repo)
            sources.append(choice.load())
        except (BlockdraftError, MemoryError, OSError) as error:
            logger.warning("going on without %s: %s", choice.title, first_line(error))
    return sources


def _megabytes(size: int) -> str:
    return f" ({size / 1e6:,.0f} MB)" if size else ""


def _listed(titles: list[str]) -> str:
    *others, last = titles
    return f"{', '.join(others)} and {last}" if others else f"{last} alone"

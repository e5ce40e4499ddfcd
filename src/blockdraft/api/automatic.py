"""Fetching and loading what `--drafter auto` has chosen. Nothing here may stop the model."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from blockdraft.backends.memory import require_room
from blockdraft.engine.propose.sources.base import GuessSource
from blockdraft.errors import first_line
from blockdraft.formats import hub
from blockdraft.system import available_memory

logger = logging.getLogger(__name__)

_PATIENCE = 1.5  # Seconds, for the hub to show that it can be reached.


class Choice(NamedTuple):
    title: str
    load: Callable[[], GuessSource]
    repo: str | None = None
    needs: tuple[str, ...] = ()  # Files of it, beside the config and the weights.
    memory: int = 0  # Bytes, if they are known beforehand,
    download: int = 0  # for a hub that does not say.


def obtain(choices: Sequence[Choice], *, lookup: bool) -> list[GuessSource]:
    """One line says what will draft, what has to be downloaded, and what is left out."""
    notes: list[str] = []
    usable: list[tuple[Choice, bool]] = []  # Each with whether it has to be downloaded.
    patience: float | None = _PATIENCE
    for choice in choices:
        try:
            size = hub.download_size(choice.repo, choice.needs, patience) if choice.repo else None
            require_room(choice.title, choice.memory or size or 0, available_memory())
        except TimeoutError:
            notes.append(f"the hub did not answer in time, and --drafter {choice.repo} would wait")
            patience = 0
        except Exception as error:
            notes.append(first_line(error))
        else:
            usable.append((choice, size is not None))
            if size is not None:
                notes.append(f"downloading {choice.repo} once{_megabytes(size or choice.download)}")
                patience = None
    titles = [choice.title for choice, _ in usable] + ["lookup"] * lookup
    if parts := [f"drafting with {_listed(titles)}", *notes] if titles else notes:
        logger.info("%s", "; ".join(parts))

    sources = []
    for choice, is_remote in usable:
        try:
            if is_remote and choice.repo:
                hub.download(choice.repo)
            sources.append(choice.load())
        except Exception as error:
            logger.warning("going on without %s: %s", choice.title, first_line(error))
    return sources


def _megabytes(size: int) -> str:
    return f" ({size / 1e6:,.0f} MB)" if size else ""


def _listed(titles: list[str]) -> str:
    *others, last = titles
    return f"{', '.join(others)} and {last}" if others else f"{last} alone"

"""What `--drafter auto` chooses, and fetching it. Nothing here may stop the model."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from blockdraft.api.source import TOKENIZER_FILES
from blockdraft.backends.memory import require_room
from blockdraft.draft_models.catalog import draft_models_for
from blockdraft.drafters.catalog import local_drafter, published_drafter
from blockdraft.engine.propose.sources.base import GuessSource
from blockdraft.engine.tree import Source
from blockdraft.errors import BlockdraftError, first_line
from blockdraft.formats import hub
from blockdraft.formats.hub_cache import cached_folder
from blockdraft.heads.finding import local_head, published_head
from blockdraft.models.checkpoint import TargetCheckpoint
from blockdraft.models.identity import Identity
from blockdraft.system import available_memory

logger = logging.getLogger(__name__)

_PATIENCE = 1.5  # Seconds, for the hub to show that it can be reached.


class Choice(NamedTuple):
    kind: Source
    name: str  # As `--drafter` would take it.
    title: str
    repo: str | None = None
    needs: tuple[str, ...] = ()  # Files of it, beside the config and the weights.
    memory: int = 0  # Bytes, if they are known beforehand,
    download: int = 0  # for a hub that does not say.
    fallback: "Choice | None" = None  # In case it cannot be had.


def choices(identity: Identity, checkpoint: TargetCheckpoint | None) -> list[Choice]:
    """The models that would draft. It loads nothing, and does not ask the hub.

    Memory goes to them in this order, and each keeps running only for what it adds to those
    before it. Nothing is downloaded for a model that has its head here. A target in PyTorch has
    no `checkpoint`.
    """
    found, has_head = [], bool(checkpoint and local_head(checkpoint))
    if local := local_drafter(identity):
        found.append(Choice("drafter", str(local.folder), "the model's drafter"))
    if has_head:
        found.append(Choice("head", "head", "the model's prediction head"))
    elif checkpoint and (repo := published_head(checkpoint)):
        found.append(Choice("head", repo, repo, repo))
    if not local and (published := published_drafter(identity)):
        found.append(Choice("drafter", published.repo, published.repo, published.repo))
    if checkpoint and (small := _draft_model(checkpoint)):
        found.append(small)
    return [*filter(None, map(_first_here, found))] if has_head else found


def _first_here(choice: Choice | None) -> Choice | None:
    while choice:
        with suppress(BlockdraftError, OSError):
            if not choice.repo or cached_folder(choice.repo, choice.needs):
                return choice._replace(fallback=None)
        choice = choice.fallback
    return None


def _draft_model(target: TargetCheckpoint) -> Choice | None:
    choice = None
    for x in reversed(draft_models_for(target)):
        sizes = x.memory, x.download
        choice = Choice("draft_model", x.repo, x.title, x.repo, TOKENIZER_FILES, *sizes, choice)
    return choice


def obtain(
    wanted: Sequence[Choice],
    load: Callable[[Choice], GuessSource],
    *,
    lookup: bool = True,
    announce: bool = True,
) -> list[GuessSource]:
    """One line says what is downloaded and what is left out, and with `announce` what drafts."""
    usable, notes = _available(wanted)
    titles = [choice.title for choice in usable] + ["lookup"] * lookup
    if parts := [f"drafting with {_listed(titles)}", *notes] if titles and announce else notes:
        logger.info("%s", "; ".join(parts))

    sources = []
    for choice, is_remote in usable.items():
        try:
            if is_remote and choice.repo:
                hub.download(choice.repo)
            sources.append(load(choice))
        except Exception as error:
            logger.warning("going on without %s: %s", choice.title, first_line(error))
    return sources


def _available(wanted: Sequence[Choice]) -> tuple[dict[Choice, bool], list[str]]:
    """Those that can be had, each with whether it has to be downloaded, and what to say."""
    usable: dict[Choice, bool] = {}
    notes: list[str] = []
    patience: float | None = _PATIENCE
    room = available_memory()
    choice: Choice | None
    for choice in wanted:
        while choice:
            try:
                size = hub.download_size(x, choice.needs, patience) if (x := choice.repo) else None
                require_room(choice.title, needed := choice.memory or size or 0, room)
            except TimeoutError:
                notes.append(
                    f"the hub did not answer in time, and --drafter {choice.repo} would wait"
                )
                patience = 0
            except Exception as error:
                notes.append(first_line(error))
            else:
                usable[choice], room = size is not None, max(room - needed, 0)
                if size is not None:
                    amount = _megabytes(size or choice.download)
                    notes.append(f"downloading {choice.repo} once{amount}")
                    patience = None
                break
            choice = choice.fallback
    return usable, notes


def _megabytes(size: int) -> str:
    return f" ({size / 1e6:,.0f} MB)" if size else ""


def _listed(titles: list[str]) -> str:
    *others, last = titles
    return f"{', '.join(others)} and {last}" if others else f"{last} alone"

"""Copies of the drafters that were trained on this machine, for `--drafter auto` to find."""

import logging
import os
import shutil
import time
from pathlib import Path

from blockdraft.drafters.checkpoint import SIDE_FILE, DrafterCheckpoint
from blockdraft.errors import BlockdraftError
from blockdraft.files import creating
from blockdraft.formats.safetensors import weight_files
from blockdraft.models.identity import Identity

logger = logging.getLogger(__name__)

_DESCRIPTIONS = (SIDE_FILE, "README.md", "curve.png")


def registered_drafter(target: Identity) -> DrafterCheckpoint | None:
    """The newest for these weights."""
    for side in sorted(_home().glob(f"[0-9]*/{SIDE_FILE}"), reverse=True):
        try:
            if (drafter := DrafterCheckpoint(side.parent)).made_for(target):
                return drafter
        except BlockdraftError as error:
            logger.warning("passing over a registered drafter: %s", error)
    return None


def register(drafter: DrafterCheckpoint) -> Path:
    """Earlier ones stay, so deleting this copy brings the one before it back."""
    path = _home() / f"{time.time_ns() // 10**6}-{drafter.folder.resolve().name}"
    with creating(path) as folder:
        copy_drafter(drafter, folder)
    return path


def copy_drafter(drafter: DrafterCheckpoint, folder: Path) -> None:
    """The drafter and its card, without the answers and the state of its run."""
    source, weights = drafter.folder, weight_files(drafter.folder)
    names = ["config.json", *_DESCRIPTIONS, *["model.safetensors.index.json"] * (len(weights) > 1)]
    folder.mkdir()
    for path in filter(Path.exists, [*weights, *map(source.joinpath, names)]):
        shutil.copyfile(path, folder / path.name)


def _home() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    return Path(os.path.expanduser(data)) / "blockdraft/drafters"  # noqa: PTH111 (it never raises)

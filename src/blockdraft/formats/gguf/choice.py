"""Which of a repository's or a folder's GGUF files is meant, going by their names."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from blockdraft.errors import BlockdraftError
from blockdraft.formats.gguf.reader import part_names

DEFAULT_TYPES = ("Q4_K_M", "Q8_0")
# Files that go with a model: projectors for images, importance matrices, and drafters.
_COMPANION = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^(mtp|dflash|dspark|eagle3)-", re.I)
_TYPE = re.compile(r"(?<![a-z0-9])([it]?q\d\w*|b?f16|f32|mxfp4\w*)(?=[.-])", re.I)


def matching_gguf(files: Sequence[str], tag: str) -> str | None:
    """The model with `tag` as a whole word of its name; without one, the usual or the only one."""
    models = _models(files)
    for wanted in [tag] if tag else DEFAULT_TYPES:
        word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?=[./-]|$)", re.I)
        if found := [*filter(word.search, models)]:
            return min(found, key=len)
    return models[0] if len(models) == 1 and not tag else None


def choose_gguf(files: Sequence[str], tag: str, place: object) -> str:
    if name := matching_gguf(files, tag):
        return name
    if not (models := _models(files)):
        raise BlockdraftError(f"{place} has no model in GGUF; check the name, or drop its :TYPE")
    kinds = sorted({(_TYPE.findall(name) or [name])[-1] for name in models})
    raise BlockdraftError(
        f"{place} has no {tag or ' or '.join(DEFAULT_TYPES)} file; "
        f"name one of {', '.join(kinds):.400}"
    )


def _models(files: Sequence[str]) -> list[str]:
    """One name for each model: that of its first part."""
    names = [name for name in files if name.lower().endswith(".gguf")]
    return sorted({part_names(x)[0] for x in names if not _COMPANION.search(PurePosixPath(x).name)})

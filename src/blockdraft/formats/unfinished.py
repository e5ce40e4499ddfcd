"""Finding the zeros that an unfinished download leaves in a file of the full size.

Sound models hold zeros too: rows of padding, a bias, a whole matrix in a layer that was added
later. So zeros count only where they swallow the vectors between two matrices, or end the file.
"""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockdraft.arrays import Array
from blockdraft.errors import BlockdraftError

_MARGIN = 1024  # Bytes of a matrix that are not all zero by chance.
_STRAY = 32  # Bytes at the end of a row that may be.
_PADDING_SHARE = 32  # At most one row in this many is padding.


class Extent(NamedTuple):
    """Where a tensor lies."""

    path: Path
    start: int
    end: int
    shape: tuple[int, ...]


def refuse_unfinished(extents: Iterable[Extent]) -> None:
    for path, own in itertools.groupby(sorted(extents), lambda extent: extent.path):
        if _is_unfinished(np.memmap(path, np.uint8, "r"), [*own]):
            raise BlockdraftError(
                f"{path} has zeros where weights should be, as an unfinished download leaves it; "
                "download or copy it again"
            )


def _is_unfinished(data: Array, extents: list[Extent]) -> bool:
    matrices = [i for i, x in enumerate(extents) if x.shape[1:] and x.end - x.start >= _MARGIN]
    for before, after in itertools.pairwise([*matrices, len(extents)]):
        stop = extents[after].start + _MARGIN if after < len(extents) else len(data)
        if after > before + 1 and not data[extents[before].end - _MARGIN : stop].any():
            return True
    return len(extents) - 1 in matrices and _is_cut(data, extents[-1])


def _is_cut(data: Array, matrix: Extent) -> bool:
    """Whether it ends in zeros that are not a few whole rows."""
    size = matrix.end - matrix.start
    row_bytes = max(1, size // math.prod(matrix.shape[:-1]))
    if data[matrix.end - min(size, max(_MARGIN, row_bytes)) : matrix.end].any():
        return False
    tail = data[matrix.end - size // _PADDING_SHARE : matrix.end].tobytes()
    kept = len(tail.rstrip(b"\0"))
    return not kept or (len(tail) - kept) % row_bytes > _STRAY

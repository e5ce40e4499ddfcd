"""Finding the zeros that an unfinished download leaves in a file of the full size.

Sound models hold zeros too: padding rows, a bias, a whole matrix in a layer that was added later.
So they count only where they swallow the vectors between two matrices, or end the file.
"""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockdraft.errors import BlockdraftError

_MARGIN = 1024  # Bytes of the matrices on both sides.
_PADDING_SHARE = 32  # A matrix may end in one row of zeros in this many, as a vocabulary does.


class Extent(NamedTuple):
    """Where a tensor lies."""

    path: Path
    start: int
    end: int
    is_matrix: bool


def refuse_unfinished(extents: Iterable[Extent]) -> None:
    for path, own in itertools.groupby(sorted(extents), lambda extent: extent.path):
        data = np.memmap(path, np.uint8, "r")
        if not all(data[start:end].any() for start, end in _never_zero([*own])):
            raise BlockdraftError(
                f"{path} has zeros where weights should be, as an unfinished download leaves it; "
                "download or copy it again"
            )


def _never_zero(extents: list[Extent]) -> Iterator[tuple[int, int]]:
    matrices = [i for i, x in enumerate(extents) if x.is_matrix and x.end - x.start >= _MARGIN]
    for before, after in itertools.pairwise([*matrices, len(extents)]):
        _, start, end, _ = extents[before]
        stop = extents[after].start + _MARGIN if after < len(extents) else extents[-1].end
        if after > before + 1:
            yield end - _MARGIN, stop
        elif after == len(extents):
            yield end - max(_MARGIN, (end - start) // _PADDING_SHARE), stop

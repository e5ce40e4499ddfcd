"""A matrix whose rows are looked up for as long as a model runs, such as its embedding."""

import os
import sys
import threading
import weakref
from dataclasses import replace

import numpy as np

from blockdraft.arrays import Array, Ints
from blockdraft.formats.weights import Weight

_SEEKING = threading.Lock()


class Table:
    """A weight that maps a file is left there, so only the rows in use take memory.

    They are read and not mapped: a mapping would show whatever is later copied over the file, and
    end the process if the file shrank. Deleting the file, or moving another to its name, is safe,
    or on Windows is refused.
    """

    def __init__(self, weight: Weight) -> None:
        self._length, data = len(weight), weight.data
        self._weight, self._descriptor = weight, None
        if (mapping := _mapping_under(data)) is not None:
            self._weight = replace(weight, data=data[:0].copy())
            self._path = str(mapping.filename)
            self._descriptor = os.open(self._path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            weakref.finalize(self, os.close, self._descriptor)
            self._version = _version(self._descriptor)
            first = mapping.offset + data.ctypes.data - mapping.ctypes.data
            self._offsets = first + data.strides[0] * np.arange(len(data))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: Ints) -> Weight:
        weight, descriptor = self._weight, self._descriptor
        if descriptor is None:
            return weight[rows]
        data = np.empty((len(rows), weight.data.shape[1]), np.uint8)
        for row, offset in zip(data, self._offsets[rows].tolist(), strict=True):
            _read_into(row, descriptor, offset)
        if _version(descriptor) != self._version:  # No fault of the request's, so not our error.
            raise OSError(f"{self._path} was overwritten while in use, and must be loaded again")
        return Weight(weight.format, data, weight.width)


def _read_into(row: Array, descriptor: int, offset: int) -> None:
    if sys.platform == "win32":
        with _SEEKING:
            os.lseek(descriptor, offset, os.SEEK_SET)
            data = os.read(descriptor, len(row))
        row[: len(data)] = np.frombuffer(data, np.uint8)
    else:  # A forked process shares the position.
        os.preadv(descriptor, [row.data], offset)


def _mapping_under(view: Array) -> "np.memmap | None":
    base: object = view
    while isinstance(base, np.ndarray) and not isinstance(base, np.memmap):
        base = base.base
    return base if isinstance(base, np.memmap) else None


def _version(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns

"""A drafter's matrices in 8 bits: integers, times a scale for each row and one for each column.

The matrix that fuses features needs the second scale, since its columns differ a thousandfold.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from blockdraft.arrays import Array, to_bfloat16, to_float32
from blockdraft.formats.safetensors import Tensors

_ROWS, _COLUMNS = ".row_scales", ".column_scales"
_TINY = np.float32(1e-30)


def in_eight_bits(tensors: Mapping[str, Array]) -> dict[str, Array]:
    stored = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2:
            matrix = to_float32(tensor)
            columns = np.abs(matrix).mean(axis=0) + _TINY
            rows = np.abs(matrix / columns).max(axis=1) / 127 + _TINY
            codes = np.round(matrix / columns / rows[:, None]).astype(np.int8)
            stored |= {name: codes, name + _ROWS: rows, name + _COLUMNS: columns}
    return stored


class EightBitTensors(Tensors):
    """Shows such matrices as bfloat16, and other tensors as they are."""

    def __init__(self, source: Path) -> None:
        super().__init__(source)
        self._scales: dict[str, tuple[Array, ...]] = {}
        for name, shape in list(self.shapes.items()):
            names = name + _ROWS, name + _COLUMNS
            if [self.shapes.get(x) for x in names] == [shape[:1], shape[1:]]:
                self._scales[name] = tuple(map(self.floats, names))
                del self.shapes[names[0]], self.shapes[names[1]]

    def format_of(self, name: str) -> str:
        return "BF16" if name in self._scales else super().format_of(name)

    def __getitem__(self, name: str) -> Array:
        stored = super().__getitem__(name)
        if name not in self._scales:
            return stored
        rows, columns = self._scales[name]
        return to_bfloat16(stored.astype(np.float32) * rows[:, None] * columns)

"""What every checkpoint offers, whatever its files: named weights, each in an explicit format."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from blockdraft._kernels import supported_kernels
from blockdraft.arrays import BFLOAT16, Array, Floats, Ints
from blockdraft.errors import BlockdraftError

Shapes = dict[str, tuple[int, ...]]
FLOAT_FORMATS: dict[str, np.dtype[Any]] = {
    "BF16": BFLOAT16,
    "F16": np.dtype("f2"),
    "F32": np.dtype("f4"),
}
_KERNELS = supported_kernels()[0]


@dataclass(frozen=True)
class Weight:
    """A tensor as rows of bytes. A vector is one row."""

    format: str
    data: Array  # [rows, bytes in a row]
    width: int

    @classmethod
    def of(cls, array: Array) -> "Weight":
        name = next(name for name, dtype in FLOAT_FORMATS.items() if array.dtype == dtype)
        rows = np.ascontiguousarray(array).reshape(-1, array.shape[-1])
        return cls(name, rows.view(np.uint8), array.shape[-1])

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | Ints) -> "Weight":
        return replace(self, data=self.data[rows])

    def floats(self) -> Floats:
        out = np.empty((len(self), self.width), np.float32)
        _KERNELS.unpack(self.format, np.ascontiguousarray(self.data), out)
        return out

    def values(self) -> Array:
        """In the stored precision, or in float32 if they are quantised."""
        dtype = FLOAT_FORMATS.get(self.format)
        return self.floats() if dtype is None else self.data.view(dtype)


class Checkpoint(ABC):
    source: Path  # What the user named.
    files: list[Path]  # All that the weights depend on.
    shapes: Shapes

    @abstractmethod
    def format_of(self, name: str) -> str: ...

    @abstractmethod
    def weight(self, name: str) -> Weight:
        """It may map the file, whose pages are then released with it. To keep it, make a Table."""

    def stored_name(self, name: str) -> str:
        """What the files call a weight, or would."""
        return name

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def floats(self, name: str, rows: slice = slice(None)) -> Floats:
        if len(self.shapes[name]) == 2:
            return self.weight(name)[rows].floats()
        return self.weight(name).floats().reshape(self.shapes[name])[rows]

    def check(self, expected: Shapes, *, redundant: tuple[str, ...] = ()) -> None:
        """Refuse missing, misshapen and unknown tensors, but for names ending in `redundant`."""
        remedy = "its settings and its weights must come from the same model"
        readable = _KERNELS.stored_formats
        for name, shape in expected.items():
            stored = self.stored_name(name)
            if name not in self.shapes:
                raise BlockdraftError(f"{self.source} lacks the tensor {stored}; {remedy}")
            if self.format_of(name) not in readable:
                raise BlockdraftError(
                    f"{stored} in {self.source} is {self.format_of(name)}, which blockdraft "
                    "cannot read; use a 16-bit checkpoint, or a GGUF such as Q4_K_M or Q8_0"
                )
            if self.shapes[name] != shape:
                raise BlockdraftError(
                    f"{stored} in {self.source} has shape {self.shapes[name]}, not {shape}; "
                    f"{remedy}"
                )
        for name in self.shapes:
            if name not in expected and not name.endswith(redundant):
                raise BlockdraftError(
                    f"{self.source} has the tensor {self.stored_name(name)}, which "
                    "blockdraft cannot apply; use a checkpoint without that feature"
                )


class Renamed(Checkpoint):
    """Some of a checkpoint's weights, under other names."""

    def __init__(self, inner: Checkpoint, stored_names: Mapping[str, str]) -> None:
        self.source, self.files = inner.source, inner.files
        self.shapes = {name: inner.shapes[stored] for name, stored in stored_names.items()}
        self._inner, self._stored_names = inner, stored_names

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def format_of(self, name: str) -> str:
        return self._inner.format_of(self._stored_names[name])

    def weight(self, name: str) -> Weight:
        return self._inner.weight(self._stored_names[name])

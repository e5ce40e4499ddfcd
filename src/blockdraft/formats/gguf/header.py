"""The header of one GGUF file: its metadata, and where its tensors lie.

Every count and length in it is checked before anything of that size is made.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from blockdraft.errors import BlockdraftError

MAGIC = b"GGUF"

# ggml's number for a tensor type: its name, and the weights and bytes in one of its blocks.
TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    31: ("Q4_0_4_4", 32, 18),
    32: ("Q4_0_4_8", 32, 18),
    33: ("Q4_0_8_8", 32, 18),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}

# The types of metadata, numbers by their codes in NumPy.
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9

# The largest vocabularies in use need 16 MB and 1.3 million values.
MOST_BYTES = 128 << 20
_MOST_VALUES = 4 << 20
_MOST_ENTRIES = 1 << 16


class Placed(NamedTuple):
    """A tensor in a file."""

    path: Path
    offset: int
    type: str
    shape: tuple[int, ...]  # Outermost first, which is the reverse of the file's order.
    row_bytes: int

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Placed]


class HeaderCutShort(BlockdraftError):
    """The header runs past the bytes at hand."""


def damaged(path: Path, cause: str) -> BlockdraftError:
    return BlockdraftError(f"{path} is truncated or damaged ({cause}); download or copy it again")


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if not (size := path.stat().st_size):  # It could not be mapped.
                return parse_header(path, b"", size)
            with mmap.mmap(file.fileno(), min(size, MOST_BYTES), access=mmap.ACCESS_READ) as data:
                return parse_header(path, data, size)
    except OSError as error:
        raise BlockdraftError(f"cannot read {path} ({error.strerror}); check the path") from error


def parse_header(path: Path, start: bytes | mmap.mmap, file_size: int) -> Header:
    if start[: len(MAGIC)] != MAGIC:
        raise BlockdraftError(
            f"{path} is not a GGUF file (it does not begin with 'GGUF'); "
            "download it again, or give another file"
        )
    return _Parser(path, start).header(file_size)


class _Parser:
    def __init__(self, path: Path, data: bytes | mmap.mmap) -> None:
        self._path, self._data = path, data
        self._position = len(MAGIC)
        self._values_left = _MOST_VALUES

    def header(self, file_size: int) -> Header:
        if (version := self._unsigned(4)) not in (2, 3):
            found = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
            raise BlockdraftError(
                f"{self._path} {found}; use a little-endian GGUF file of version 2 or 3"
            )
        num_tensors, num_keys = self._unsigned(8), self._unsigned(8)
        if max(num_tensors, num_keys) > _MOST_ENTRIES:
            self._fail(f"it claims {num_tensors} tensors and {num_keys} keys")
        metadata = self._unique([(self._string(), self._value()) for _ in range(num_keys)])
        tensors = self._unique([self._tensor() for _ in range(num_tensors)])

        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            self._fail("its alignment is not a power of two")
        end = start = self._position + -self._position % alignment
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset % alignment or start + tensor.offset < end:
                self._fail(f"the tensor {name!r:.80} is out of place")
            tensors[name] = tensor._replace(offset=start + tensor.offset)
            end = tensors[name].end
        if tensors and end > file_size:
            self._fail(f"it has {file_size:,} bytes, and its tensors need {end:,}")
        return Header(metadata, tensors)

    def _tensor(self) -> tuple[str, Placed]:
        name, rank = self._string(), self._unsigned(4)
        if rank > 4:
            self._fail(f"the tensor {name!r:.80} has {rank} dimensions")
        shape = tuple(reversed([self._unsigned(8) for _ in range(rank)])) or (1,)
        code, offset = self._unsigned(4), self._unsigned(8)
        if code not in TENSOR_TYPES:
            raise BlockdraftError(
                f"the tensor {name!r:.80} in {self._path} has the unknown type {code}; "
                "use a common type of file, such as Q4_K_M or Q8_0"
            )
        kind, block_weights, block_bytes = TENSOR_TYPES[code]
        if 0 in shape or shape[-1] % block_weights:
            self._fail(f"the {kind} tensor {name!r:.80} cannot have the shape {shape}")
        row_bytes = shape[-1] // block_weights * block_bytes
        return name, Placed(self._path, offset, kind, shape, row_bytes)

    def _value(self) -> Any:
        if (kind := self._unsigned(4)) != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._unsigned(4), self._unsigned(8))

    def _values(self, kind: int, count: int) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            self._fail(f"it claims more than {_MOST_VALUES:,} values of metadata")
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            self._fail(f"its metadata has the unknown type {kind}")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _strings(self, count: int) -> list[str]:
        """One tight loop, because a vocabulary with its merges is up to 800,000 strings."""
        data, end, length_at = self._data, self._position, struct.Struct("<Q").unpack_from
        strings, size = [], len(data)
        for _ in range(count):
            start = end + 8
            if start > size or (end := start + length_at(data, end)[0]) > size:
                raise HeaderCutShort(damaged(self._path, "its header has no end"))
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._position = end
        return strings

    def _string(self) -> str:
        return self._strings(1)[0]

    def _unsigned(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > len(self._data):
            raise HeaderCutShort(damaged(self._path, "its header has no end"))
        return self._data[start : self._position]

    def _unique(self, entries: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(named := dict(entries)) < len(entries):
            self._fail("a name occurs twice in it")
        return named

    def _fail(self, cause: str) -> NoReturn:
        raise damaged(self._path, cause)

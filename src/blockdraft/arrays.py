"""Names for the NumPy arrays that cross module boundaries, and bfloat16."""

import math
import operator
from collections.abc import Sequence
from itertools import compress, count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Array = NDArray[Any]

# NumPy has no bfloat16, so such arrays hold their bits. (ml_dtypes takes a second to import.)
BFLOAT16 = np.dtype(np.uint16)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Starting on a cache line, which keeps vector loads whole. Unwritten pages cost nothing."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens two texts start with in common."""
    return next(compress(count(), map(operator.ne, a, b)), min(len(a), len(b)))


def to_float32(array: Array) -> Floats:
    if array.dtype == BFLOAT16:
        return np.left_shift(array, 16, dtype=np.uint32).view(np.float32)
    return array.astype(np.float32, copy=False)


def to_bfloat16(array: Floats) -> Array:
    return ((array.view(np.uint32) + 0x8000) >> 16).astype(BFLOAT16)

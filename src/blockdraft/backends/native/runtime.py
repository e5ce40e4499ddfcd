"""What native models run on: a build of the kernels, threads, and memory for weights."""

import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import numpy as np

from blockdraft import _kernels
from blockdraft.arrays import Array
from blockdraft.errors import BlockdraftError
from blockdraft.system import default_threads, huge_pages, memory_nodes

T = TypeVar("T")

MAX_ROWS = 192  # Rows in one pass. Longer prompts are prefilled in chunks.
_MAX_THREADS = 1024
_SLAB_BYTES = 64 << 20


def checked_threads(threads: int) -> int:
    if not isinstance(threads, int) or not 1 <= threads <= _MAX_THREADS:
        raise BlockdraftError(f"threads is {threads!r}; it must be from 1 to {_MAX_THREADS}")
    return threads


@cache
def _pool(threads: int) -> _kernels.Pool:
    """All models share it. A second pool's idle threads would spin on the cores of the first's."""
    return _kernels.Pool(threads)


class Runtime:
    def __init__(self, threads: int | None = None, kernels: _kernels.Kernels | None = None) -> None:
        self.threads = default_threads() if threads is None else checked_threads(threads)
        self.kernels = kernels or _kernels.supported_kernels()[0]
        self._pool = _pool(self.threads)
        self._memory_nodes = memory_nodes()
        self._slab: Array = np.empty(0, np.uint8)
        self._slab_lock = threading.Lock()

    def program(self) -> _kernels.Program:
        return _kernels.Program(self.kernels, self._pool)

    def allocate(self, shape: tuple[int, ...]) -> Array:
        """Bytes for panels of weights: on huge pages, and near the threads that will read them."""
        size = math.prod(shape)
        padded = -(-size // 64) * 64
        with self._slab_lock:
            if padded > len(self._slab):
                self._slab = np.frombuffer(huge_pages(max(padded, _SLAB_BYTES)), np.uint8)
            block, self._slab = self._slab[:size], self._slab[padded:]
        if self._memory_nodes > 1:
            self._pool.touch(block.reshape(shape[0], -1))
        return block.reshape(shape)

    def load_all(self, loaders: Iterable[Callable[[], T]]) -> list[T]:
        with ThreadPoolExecutor(min(self.threads, 4)) as pool:
            return list(pool.map(lambda load: load(), loaders))

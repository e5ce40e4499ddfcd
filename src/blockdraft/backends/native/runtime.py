"""What native models run on: a build of the kernels, threads, and memory for weights."""

import contextlib
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np

from blockdraft import _kernels
from blockdraft.arrays import Array
from blockdraft.errors import BlockdraftError

T = TypeVar("T")

MAX_ROWS = 192  # Rows in one pass. Longer prompts are prefilled in chunks.
_MAX_THREADS = 1024
_SLAB_BYTES = 64 << 20


def default_threads() -> int:
    """One thread for each physical core that this process may use, within its CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    threads = len(cpus)
    with contextlib.suppress(OSError):
        siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        threads = len({Path(siblings.format(cpu)).read_text() for cpu in cpus})
    with contextlib.suppress(OSError, ValueError):  # No quota reads as "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        threads = min(threads, max(1, quota // period))
    return threads


def checked_threads(threads: int) -> int:
    if not isinstance(threads, int) or not 1 <= threads <= _MAX_THREADS:
        raise BlockdraftError(f"threads is {threads!r}; it must be from 1 to {_MAX_THREADS}")
    return threads


class Runtime:
    def __init__(self, threads: int | None = None, kernels: _kernels.Kernels | None = None) -> None:
        self.threads = default_threads() if threads is None else checked_threads(threads)
        self.kernels = kernels or _kernels.supported_kernels()[0]
        self._pool = _kernels.Pool(self.threads)
        self._slab: Array = np.empty(0, np.uint8)
        self._slab_lock = threading.Lock()

    def program(self) -> _kernels.Program:
        return _kernels.Program(self.kernels, self._pool)

    def allocate(self, shape: tuple[int, ...]) -> Array:
        """Bytes for weights, on huge pages where the system has them: a pass streams them all."""
        size = math.prod(shape)
        padded = -(-size // 64) * 64
        with self._slab_lock:
            if padded > len(self._slab):
                memory = mmap.mmap(-1, max(padded, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):
                    memory.madvise(mmap.MADV_HUGEPAGE)
                self._slab = np.frombuffer(memory, np.uint8)
            block, self._slab = self._slab[:size], self._slab[padded:]
        return block.reshape(shape)

    def load_all(self, loaders: Iterable[Callable[[], T]]) -> list[T]:
        with ThreadPoolExecutor(min(self.threads, 4)) as pool:
            return list(pool.map(lambda load: load(), loaders))

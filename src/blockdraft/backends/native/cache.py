"""One sequence's keys and values."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockdraft._kernels import CACHE_BLOCK, keep_rows
from blockdraft.arrays import Array, aligned_zeros
from blockdraft.backends.native.runtime import MAX_ROWS
from blockdraft.models.spec import Attention, Mixer

Place = tuple[int, int, int, int]  # Which ring, which of its layers, the heads and their size.


class _Kind(NamedTuple):
    """Layers of one kind share their arrays."""

    kv_heads: int
    head_dim: int
    window: int


class CacheLayout:
    """Where in a cache each layer's keys and values lie."""

    def __init__(self, mixers: Iterable[Mixer], *, half: bool = False) -> None:
        self.dtype = np.dtype(np.float16 if half else np.float32)
        self.kinds = Counter[_Kind]()
        self.places: list[Place | None] = []
        for mixer in mixers:
            if not isinstance(mixer, Attention):
                self.places.append(None)
            elif mixer.source_layer is not None:
                self.places.append(self.places[mixer.source_layer])
            else:
                self.kinds[kind := _Kind(mixer.kv_heads, mixer.head_dim, mixer.window)] += 1
                self.places.append((list(self.kinds).index(kind), self.kinds[kind] - 1, *kind[:2]))


class KVCache:
    """A pass writes provisional rows after the first `length` slots; `commit` keeps some."""

    def __init__(self, layout: CacheLayout) -> None:
        self.length = 0
        self._written = 0  # The most slots that a pass has ever reached.
        self._rings = [Ring(kind, count, layout.dtype) for kind, count in layout.kinds.items()]

    def most_bytes(self, tokens: int) -> int:
        return sum(ring.bytes_for(tokens) for ring in self._rings)

    def retire(self) -> int:
        """Spare blocks can be resident although unwritten, as reused heap or in a huge page."""
        for ring in self._rings:
            if len(ring) > (blocks := _blocks(self.length)) + blocks // 4:
                ring.resize(blocks)
        return sum(ring.nbytes for ring in self._rings)

    def copy_from(self, other: "KVCache", length: int) -> None:
        self._copy_rings(other._rings, length, other._written)

    def rewind(self, length: int) -> None:
        """Keep the first `length` tokens, or fewer if that cannot be done."""
        if not all(ring.remembers(length, self._written) for ring in self._rings):
            length = self._written = 0
        self.length = length

    def _copy_rings(self, rings: Sequence["Ring"], length: int, written: int) -> None:
        if not all(ring.remembers(length, written) for ring in rings):
            return
        self.reserve(length)
        for ring, source in zip(self._rings, rings, strict=True):
            used = slice(_blocks(length))
            ring.keys[used], ring.values[used] = source.keys[used], source.values[used]
        self.length, self._written = length, written

    def reserve(self, slots: int) -> None:
        for ring in self._rings:
            if len(ring) < min(blocks := _blocks(slots), ring.most_blocks):
                ring.resize(min(max(blocks, 2 * len(ring)), ring.most_blocks))

    def segment(self, parents: Sequence[int], certain: int = 0) -> Any:
        """Make room for new rows with these parents, and describe them to the kernels.

        The first `certain` of them will be committed, whatever the pass finds.
        """
        self.reserve(end := self.length + len(parents))
        self._written = max(self._written, end)
        return [(ring.keys, ring.values) for ring in self._rings], self.length, parents, None

    def commit(self, path: Sequence[int]) -> None:
        if path and path[-1] >= len(path):  # Otherwise its rows are in place.
            for ring in self._rings:
                keep_rows(ring.keys, ring.values, self.length, path)
        self.length += len(path)


class Ring:
    """Slots in blocks. With a window, it stops growing and new blocks replace the oldest.

    `Sequence` in csrc/kernels.h gives the layout within a block.
    """

    def __init__(self, kind: _Kind, layers: int, dtype: np.dtype[Any]) -> None:
        self.window = kind.window
        self.most_blocks = _blocks(kind.window + MAX_ROWS) if kind.window else 2**31
        heads, padded_dim = (0, layers, kind.kv_heads), _blocks(kind.head_dim) * CACHE_BLOCK
        self.keys: Array = np.zeros((*heads, kind.head_dim, CACHE_BLOCK), dtype)
        self.values: Array = np.zeros((*heads, padded_dim, CACHE_BLOCK), dtype)
        self.block_bytes = sum(math.prod(x.shape[1:]) for x in (self.keys, self.values))
        self.block_bytes *= dtype.itemsize

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return len(self) * self.block_bytes

    def bytes_for(self, tokens: int) -> int:
        return min(tokens, self.most_blocks * CACHE_BLOCK) * self.block_bytes // CACHE_BLOCK

    def remembers(self, length: int, written: int) -> bool:
        """Whether it still has all that the token after the first `length` sees."""
        return written - self.most_blocks * CACHE_BLOCK <= max(0, length - self.window)

    def resize(self, blocks: int) -> None:
        self.keys, self.values = _resized(self.keys, blocks), _resized(self.values, blocks)


def _blocks(slots: int) -> int:
    return -(-slots // CACHE_BLOCK)


def _resized(array: Array, blocks: int) -> Array:
    resized = aligned_zeros((blocks, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array[:blocks]
    return resized

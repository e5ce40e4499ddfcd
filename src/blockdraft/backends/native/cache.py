"""One sequence's keys and values."""

import math
from collections.abc import Sequence

import numpy as np

from blockdraft._kernels import CACHE_BLOCK
from blockdraft.arrays import Array, aligned_zeros
from blockdraft.models.decoder import DecoderConfig


class KVCache:
    """A pass writes provisional rows after the first `length` slots; `commit` keeps some.

    Slots are grouped in blocks, and keys are transposed within a block, so that attention
    runs on the same tile as a linear layer.
    """

    def __init__(self, config: DecoderConfig, *, half: bool = False) -> None:
        dtype = np.float16 if half else np.float32
        self.length = 0
        padded_dim = -(-config.head_dim // CACHE_BLOCK) * CACHE_BLOCK
        heads = (0, config.layers, config.kv_heads)
        self._keys = np.zeros((*heads, config.head_dim, CACHE_BLOCK), dtype)
        self._values = np.zeros((*heads, CACHE_BLOCK, padded_dim), dtype)

    @property
    def bytes_per_slot(self) -> int:
        block = sum(math.prod(x.shape[1:]) for x in (self._keys, self._values))
        return self._keys.itemsize * block // CACHE_BLOCK

    def retire(self) -> int:
        """Spare blocks can be resident although unwritten, as reused heap or in a huge page."""
        blocks = -(-self.length // CACHE_BLOCK)
        if len(self._keys) > blocks + blocks // 4:
            self._keys, self._values = self._keys[:blocks].copy(), self._values[:blocks].copy()
        return self._keys.nbytes + self._values.nbytes

    def copy_from(self, other: "KVCache", length: int) -> None:
        self.reserve(length)
        blocks = slice(-(-length // CACHE_BLOCK))
        self._keys[blocks], self._values[blocks] = other._keys[blocks], other._values[blocks]
        self.length = length

    def reserve(self, slots: int) -> None:
        blocks = -(-slots // CACHE_BLOCK)
        if blocks > len(self._keys):
            blocks = max(blocks, 2 * len(self._keys))
            self._keys, self._values = _grown(self._keys, blocks), _grown(self._values, blocks)

    def segment(self, parents: Sequence[int]) -> tuple[Array, Array, int, Sequence[int]]:
        """Make room for new rows with these parents, and describe them to the kernels."""
        self.reserve(self.length + len(parents))
        return self._keys, self._values, self.length, parents

    def commit(self, path: Sequence[int]) -> None:
        for depth, row in enumerate(path):
            if row != depth:
                block, slot = divmod(self.length + depth, CACHE_BLOCK)
                from_block, from_slot = divmod(self.length + row, CACHE_BLOCK)
                self._keys[block, ..., slot] = self._keys[from_block, ..., from_slot]
                self._values[block, :, :, slot] = self._values[from_block, :, :, from_slot]
        self.length += len(path)


def _grown(array: Array, blocks: int) -> Array:
    grown = aligned_zeros((blocks, *array.shape[1:]), array.dtype)
    grown[: len(array)] = array
    return grown

"""The cache of a model that also has recurrent layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blockdraft.arrays import Floats, aligned_zeros
from blockdraft.backends.native.cache import CacheLayout, KVCache
from blockdraft.engine.protocols import MOST_BOOKMARKS


class _Bookmark(NamedTuple):
    length: int
    state: Floats  # Never changed, so caches may share it.


class RecurrentCache(KVCache):
    """A state cannot go back, so a later prompt can start only at its end or at a bookmark."""

    def __init__(self, layout: CacheLayout, state_floats: int, entry_floats: int) -> None:
        super().__init__(layout)
        self._state: Floats = aligned_zeros((state_floats,), np.float32)
        self._log: Floats = np.empty((1, entry_floats), np.float32)
        self._accepted: list[int] = []  # Entries of the log that the state has yet to take in.
        self._certain = 0
        self._bookmarks: list[_Bookmark] = []

    def bookmark(self) -> None:
        assert not self._accepted
        self._bookmarks.append(_Bookmark(self.length, self._state.copy()))

    def most_bytes(self, tokens: int) -> int:
        return super().most_bytes(tokens) + (1 + MOST_BOOKMARKS) * self._state.nbytes

    def retire(self) -> int:
        self._log = self._log[self._accepted or [0]]
        self._accepted = list(range(len(self._accepted)))
        held = [self._state, self._log, *(mark.state for mark in self._bookmarks)]
        return super().retire() + sum(array.nbytes for array in held)

    def copy_from(self, other: KVCache, length: int) -> None:
        assert isinstance(other, RecurrentCache)
        marks = [mark for mark in other._bookmarks if mark.length <= length]
        if length == other.length:
            start = _Bookmark(length, other._state)
        elif marks:
            start = marks[-1]
        else:
            return
        super().copy_from(other, start.length)
        if self.length:
            self._state[:] = start.state
            self._bookmarks = marks[:1] + marks[1:][-1:]  # The earliest serves other texts too.
            if self.length == other.length:
                self._log, self._accepted = other._log.copy(), other._accepted

    def rewind(self, length: int) -> None:
        """It also forgets all bookmarks but the last that is left."""
        marks = self._bookmarks = [x for x in self._bookmarks if x.length <= length][-1:]
        if length < self.length:
            super().rewind(marks[0].length if marks else 0)
            self._bookmarks = marks[: self.length]
            self._state[:] = marks[0].state if self.length else 0
            self._accepted = []

    def segment(self, parents: Sequence[int], certain: int = 0) -> Any:
        if (missing := len(parents) - certain - len(self._log)) > 0:
            self._log = np.pad(self._log, [(0, missing), (0, 0)])
        accepted, self._accepted, self._certain = self._accepted, [], certain
        return *super().segment(parents)[:3], (self._state, self._log, accepted, certain)

    def commit(self, path: Sequence[int]) -> None:
        self._accepted = [row - self._certain for row in path[self._certain :]]
        super().commit(path)

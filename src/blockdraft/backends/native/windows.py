"""The cache of a model whose sliding windows soon forget the places where prompts part."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from blockdraft.backends.native.cache import CacheLayout, KVCache, Ring
from blockdraft.engine.protocols import MOST_BOOKMARKS

LONGEST_SAVED_WINDOW = 1024  # A copy of a longer one can take gigabytes.


class _Copy(NamedTuple):
    length: int
    written: int
    rings: dict[int, Ring]  # Those with a window, by number. Never changed, so caches share them.


class WindowedCache(KVCache):
    """Copies its windows just before they would forget a bookmark. One copy may serve several."""

    def __init__(self, layout: CacheLayout) -> None:
        super().__init__(layout)
        self._bookmarks: list[int] = []  # Those that have needed no copy yet.
        self._copies: list[_Copy] = []

    def bookmark(self) -> None:
        self._bookmarks.append(self.length)

    def most_bytes(self, tokens: int) -> int:
        windows = [ring for ring in self._rings if ring.window]
        forgets = not all(ring.remembers(0, tokens) for ring in windows)
        copy = sum(ring.bytes_for(tokens) for ring in windows)
        return super().most_bytes(tokens) + forgets * MOST_BOOKMARKS * copy

    def retire(self) -> int:
        copied = (ring for copy in self._copies for ring in copy.rings.values())
        return super().retire() + sum(ring.nbytes for ring in copied)

    def copy_from(self, other: KVCache, length: int) -> None:
        assert isinstance(other, WindowedCache)
        super().copy_from(other, length)
        for copy in reversed(other._copies):
            if not self.length:
                rings = [copy.rings.get(*pair) for pair in enumerate(other._rings)]
                self._copy_rings(rings, min(length, copy.length), copy.written)
        self._bookmarks = [mark for mark in other._bookmarks if mark <= self.length]
        copies = [copy._replace(length=min(copy.length, self.length)) for copy in other._copies]
        copies = [
            copy
            for copy in copies
            if copy.length and all(x.remembers(copy.length, copy.written) for x in self._rings)
        ]
        self._copies = copies[:1] + copies[1:][-1:]  # The earliest serves other texts too.

    def segment(self, parents: Sequence[int], certain: int = 0) -> Any:
        marks, end = self._bookmarks, self.length + len(parents)
        if marks and not all(ring.remembers(marks[0], end) for ring in self._rings):
            rings = {i: deepcopy(ring) for i, ring in enumerate(self._rings) if ring.window}
            self._copies.append(_Copy(marks[-1], self._written, rings))
            self._bookmarks = []
        return super().segment(parents, certain)

"""One sequence's keys and values, for all layers in one tensor."""

import weakref
from collections.abc import Sequence

from torch import Tensor

from blockdraft.backends.pytorch.tensors import upload

SMALLEST_BUCKET = 256


def bucket(slots: int) -> int:
    return 1 << (max(slots, SMALLEST_BUCKET) - 1).bit_length()


class DenseCache:
    """A pass writes provisional rows after the first `length` slots; `commit` keeps some."""

    def __init__(self, data: Tensor) -> None:
        self.data = data  # [layers, 2, kv_heads, capacity, head_dim]
        self.length = 0

    @property
    def capacity(self) -> int:
        return self.data.shape[3]

    def blank(self, capacity: int) -> Tensor:
        return self.data.new_zeros(*self.data.shape[:3], capacity, self.data.shape[4])

    def move_to(self, data: Tensor) -> None:
        data[..., : self.length, :] = self.data[..., : self.length, :]
        self.data = data

    def reserve(self, slots: int) -> None:
        if slots > self.capacity:
            self.move_to(self.blank(bucket(slots)))

    def retire(self) -> int:
        self.move_to(self.blank(self.length))
        return self.data.nbytes

    def copy_from(self, other: "DenseCache", length: int) -> None:
        self.reserve(length)
        self.data[..., :length, :] = other.data[..., :length, :]
        self.length = length

    def commit(self, path: Sequence[int]) -> None:
        if path[-1] >= len(path):
            kept = upload([self.length + row for row in path], self.data.device)
            slots = slice(self.length, self.length + len(path))
            self.data[..., slots, :] = self.data.index_select(3, kept)
        self.length += len(path)

    def take_back(self) -> bool:
        self.data[..., self.length :, :] = 0
        return True


class Home:
    """A graph is tied to addresses, so the sequence that it serves moves into this one tensor."""

    def __init__(self, data: Tensor) -> None:
        self.data = data
        self._caches = weakref.WeakSet[DenseCache]()

    def admit(self, cache: DenseCache, slots: int) -> bool:
        """Whether `cache` lives here now, as it can if there are so many `slots`."""
        if cache.data is not self.data and slots <= self.data.shape[3]:
            for other in self._caches:
                if other.data is self.data:
                    other.move_to(other.blank(bucket(other.length + 1)))
            cache.move_to(self.data)
            cache.take_back()
            self._caches.add(cache)
        return cache.data is self.data

"""What a back end's target offers beyond the engine's needs."""

from typing import Any, Protocol

from blockdraft.arrays import Array, Ints
from blockdraft.engine.protocols import Target
from blockdraft.models.identity import Identity


class LoadedTarget(Target[Any], Protocol):
    backend: str
    identity: Identity
    batches: bool  # Whether sequences in one pass share a reading of the weights.
    refusal: str | None  # Why it cannot take back a wrong guess, if it cannot.

    def available_memory(self) -> int:
        """Bytes free where its caches live."""

    def embedding_rows(self, tokens: Ints) -> Array:
        """Rows of the input embedding as stored, without any scaling that the model applies."""

    def head_rows(self, tokens: Ints) -> Array: ...

"""What a back end's target offers beyond the engine's needs."""

from typing import Any, Protocol

from blockdraft.engine.protocols import Target
from blockdraft.models.identity import Tables


class LoadedTarget(Target[Any], Tables, Protocol):
    backend: str
    batch_size: int  # More sequences in a pass than this make none of them cheaper.
    refusal: str | None  # Why it cannot take back a wrong guess, if it cannot.

    def available_memory(self) -> int:
        """Bytes free where its caches live."""

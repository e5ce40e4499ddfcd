"""What a drafter, a trainer or a request needs to know of a target, on any back end."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from blockdraft.arrays import Array, Floats, Ints

_FINGERPRINT_ROWS = 128
_LAYER_NORM = re.compile(r"layers\.\d+\.(\w+_layernorm|operator_norm)\.weight$")


@dataclass(frozen=True)
class Identity:
    name: str
    fingerprint: str  # Of the first layer. Drafters are matched by it.
    last_fingerprint: str  # Of the last, which is all that some fine-tunes change.
    vocab_size: int
    hidden_size: int
    head_dim: int
    layers: int
    max_positions: int
    eos_tokens: frozenset[int]
    suppressed_tokens: frozenset[int] = frozenset()  # Its makers forbid it to write these.
    norms_fingerprint: str = ""  # Quantising changes the other two, but not this.
    is_gguf: bool = False
    embedding_scale: float = 1  # What the model multiplies its embedding's rows by.
    aliases: tuple[str, ...] = ()  # What the checkpoint says that the model is called.

    def record(self) -> dict[str, Any]:
        """What a drafter keeps, to know its model again."""
        exact = {} if self.is_gguf else {"fingerprint": self.fingerprint}
        return {"name": self.name, **exact, "norms_fingerprint": self.norms_fingerprint}

    def matches(self, record: Mapping[str, Any]) -> bool | None:
        """Whether this is the recorded model, in any format. None if the record cannot tell."""
        if "fingerprint" in record and not self.is_gguf:
            return bool(record["fingerprint"] == self.fingerprint)
        norms = record.get("norms_fingerprint")
        return bool(norms == self.norms_fingerprint) if norms else None


class Tables(Protocol):
    """All that a drafter borrows from its target. A checkpoint has it without being loaded."""

    identity: Identity

    def embedding_rows(self, tokens: Ints) -> Array:
        """Rows of the input embedding as stored, without any scaling that the model applies."""

    def head_rows(self, tokens: Ints) -> Array: ...


def fingerprint(names: Collection[str], read: Callable[[str, slice], Floats], layer: int) -> str:
    """Tells a model from its fine-tunes, whatever it is called. `read` takes a name and rows.

    It hashes signs, which survive a change of precision, in two matrices of that layer.
    """
    weights = [name for name in names if name.endswith("weight") and "lora_" not in name]
    mlp = min((name for name in weights if f".{layer}.mlp." in name), default=min(names))
    attention = max(filter(re.compile(rf"\.{layer}\.\w*attn\.").search, weights), default=mlp)
    digest = hashlib.sha256()
    for name in (mlp, attention):
        digest.update(np.packbits(np.signbit(read(name, slice(_FINGERPRINT_ROWS)))).tobytes())
    return digest.hexdigest()[:16]


def norms_fingerprint(names: Collection[str], read: Callable[[str, slice], Floats]) -> str:
    """Knows a model in any format, since files keep the weights of norms exact.

    A fine-tune that trains only matrices has its base's. Empty if no norm has the usual name.
    """
    norms = sorted((found[0], name) for name in names if (found := _LAYER_NORM.search(name)))
    digest = hashlib.sha256()
    for _, name in norms:
        digest.update((read(name, slice(None)) + 1).tobytes())  # Some files hold only this sum.
    return digest.hexdigest()[:16] if norms else ""

"""What a drafter, a trainer or a request needs to know of a target, on any back end."""

import hashlib
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from blockdraft.arrays import Floats

_FINGERPRINT_ROWS = 128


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

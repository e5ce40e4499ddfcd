"""The C++ kernels. Arguments of the wrong type raise TypeError, of the wrong shape ValueError."""

import enum
from collections.abc import Sequence

from blockdraft.arrays import Array, Floats, Ints

CACHE_BLOCK: int
QUANT_BLOCK: int
INT8_BLOCK_BYTES: int

class Kernels:
    """One instruction set's build of the kernels."""

    name: str
    panel: int
    def pack_int8(self, weights: Floats, out: Array) -> None:
        """From [panels, panel, inputs] to int8 [panels, blocks, panel * INT8_BLOCK_BYTES]."""

def supported_kernels() -> list[Kernels]:
    """The builds that this processor can run, fastest first."""

def gumbel_argmax(
    logits: Floats, temperature: float, cutoff: float, seed: int, position: int
) -> int:
    """The token that maximises logit / temperature + noise among logits of at least `cutoff`."""

def add_gumbel(scores: Floats, tokens: Ints, seed: int, position: int) -> None:
    """Add to each token's score the noise that `gumbel_argmax` gives it."""

def find_largest(values: Floats, places: Ints) -> None:
    """Fill `places` with those of the largest values, in no order. NaN counts as the largest."""

def rescore(scores: Floats, table: Floats, places: Ints, query: Floats) -> None:
    """scores += table[places] @ query"""

def favourites(
    tokens: Ints, logits: Floats, scores: Floats, count: int, others: Sequence[int]
) -> dict[int, tuple[float, float]]:
    """The `count` tokens with the highest scores, and those of `others` that are listed.

    Each has its softmax of the logits and of the scores. Empty if those are not finite.
    """

class Screen:
    """Finds a linear layer's largest output, exactly, without reading all of its weights."""

    def __init__(self, kernels: Kernels, exact: Array, coarse: Array) -> None:
        """One matrix, packed in floating point and in int8."""

    def argmax(self, x: Floats, estimates: Floats) -> int:
        """Given the coarse product of `x`; -1 if an output is NaN or the largest is infinite."""

class Epilogue(enum.Enum):
    STORE = 0
    ADD = 1
    SWIGLU = 2

class Pool:
    def __init__(self, threads: int) -> None: ...

class Program:
    """Operations on float32 buffers of one row per token, recorded once and run in order."""

    def __init__(self, kernels: Kernels, pool: Pool) -> None: ...
    def linear(
        self, x: Floats, weight: Array, bias: Floats | None, out: Floats, epilogue: Epilogue
    ) -> None: ...
    def norm(self, x: Floats, weight: Floats, eps: float, out: Floats) -> None: ...
    def copy(self, x: Floats, out: Floats) -> None: ...
    def convolve(
        self, x: Floats, base: Floats, delta: Floats, out: Floats, epilogue: Epilogue
    ) -> None: ...
    def rotate(
        self,
        qkv: Floats,
        angles: Floats,
        kv_heads: int,
        layer: int,
        q_norm: Floats | None,
        k_norm: Floats | None,
        eps: float,
    ) -> None:
        """Normalise and rotate queries and keys in place, then cache keys and values."""

    def attend(
        self, qkv: Floats, out: Floats, kv_heads: int, layer: int, window: int, causal: bool
    ) -> None: ...
    def run(self, rows: int, sequences: Sequence[tuple[Array, Array, int, Sequence[int]]]) -> None:
        """Run on the first `rows` rows. A sequence is (keys, values, committed slots, parents)."""

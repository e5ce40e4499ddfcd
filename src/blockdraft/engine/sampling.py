"""Choosing a token from the target's logits.

Sampling is Gumbel-max, with noise that is a pure function of (seed, position, token). So a
position's token depends on its logits alone, however the engine came to compute them.
"""

import math
import secrets
from dataclasses import dataclass, field
from numbers import Integral, Real

import numpy as np

from blockdraft import _kernels
from blockdraft.arrays import Floats, Ints
from blockdraft.errors import BlockdraftError

NOT_FINITE = "the model's logits are not finite; check its weights, or use a wider precision"
_COLDEST = 1e-6  # Lower temperatures would overflow float32; they choose greedily.


def random_seed() -> int:
    return secrets.randbits(63)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = field(default_factory=random_seed)

    def __post_init__(self) -> None:
        def require(name: str, valid: bool, wanted: str) -> None:
            if not valid:
                raise BlockdraftError(f"{name} is {getattr(self, name)!r}; it must be {wanted}")

        heat, top_k, top_p, seed = self.temperature, self.top_k, self.top_p, self.seed
        require("temperature", isinstance(heat, Real) and 0 <= heat <= 1000, "from 0 to 1000")
        require("top_k", isinstance(top_k, Integral) and top_k >= 0, "a count, or 0 for no limit")
        require("top_p", isinstance(top_p, Real) and 0 < top_p <= 1, "above 0 and at most 1")
        require("min_p", isinstance(self.min_p, Real) and 0 <= self.min_p <= 1, "from 0 to 1")
        require("seed", isinstance(seed, Integral) and 0 <= seed < 2**64, "from 0 to 2^64 - 1")

    @property
    def greedy(self) -> bool:
        return self.temperature < _COLDEST or self.top_k == 1

    @property
    def widest_gap(self) -> float:
        """How far below the highest logit min-p lets a token be."""
        return -self.temperature * math.log(self.min_p) if self.min_p else math.inf

    def choose(self, logits: Floats, position: int) -> int:
        """The token at `position`, given the logits after the token before it."""
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):  # argmax finds a NaN too.
            raise BlockdraftError(NOT_FINITE)
        if self.greedy:
            return best
        top_k, least = min(self.top_k, len(logits)), float(logits[best]) - self.widest_gap
        limits = self.temperature, top_k, self.top_p, least
        return _kernels.sample(logits, best, *limits, self.seed, position)

    def perturb(self, tokens: Ints, logits: Floats, position: int) -> Floats:
        """Scores whose maximum is what `choose` would pick if these were the target's logits."""
        if self.greedy:
            return logits
        scores = logits / np.float32(self.temperature)
        _kernels.add_gumbel(scores, tokens, self.seed, position)
        return scores

"""Choosing tokens where the logits are. This mirrors `engine.sampling` and its C++ noise."""

from typing import NamedTuple

import torch
from torch import Tensor

from blockdraft.backends.pytorch.tensors import upload
from blockdraft.engine.sampling import Sampling


def _signed(value: int) -> int:
    """PyTorch has no unsigned arithmetic, but signed products wrap to the same bits."""
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = _signed(0x9E3779B97F4A7C15)
_FEW = 256  # A top-k up to this spares sorting the whole vocabulary.


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift(x, 31)


def gumbel_noise(seed: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[positions, vocabulary]"""
    keys = _mix(_mix(seed + _GOLDEN) + positions * _GOLDEN)
    bits = _mix(keys[:, None] + torch.arange(vocab_size, device=positions.device) * _GOLDEN)
    dtype = torch.float32 if positions.is_mps else torch.float64
    uniform = (_shift(bits, 12).to(dtype) + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-uniform))


class Method(NamedTuple):
    """What decides the shapes of a choice. All else about a `Sampling` travels as tensors."""

    greedy: bool
    ranked: int  # How many logits top-k and top-p have to sort.

    @classmethod
    def of(cls, sampling: Sampling, vocab_size: int) -> "Method":
        if sampling.greedy or not (sampling.top_k or sampling.top_p < 1):
            return cls(sampling.greedy, 0)
        return cls(False, min(_FEW, vocab_size) if 0 < sampling.top_k <= _FEW else vocab_size)

    @classmethod
    def every(cls, vocab_size: int) -> set["Method"]:
        return {cls(True, 0), *(cls(False, n) for n in (0, min(_FEW, vocab_size), vocab_size))}

    def choose(self, logits: Tensor, positions: Tensor, reals: Tensor, counts: Tensor) -> Tensor:
        """A token for each row of float32 logits, or -1 where they are not finite."""
        peak, tokens = logits.max(dim=-1)
        if not self.greedy:
            (temperature, widest_gap, top_p), (seed, top_k) = reals.split(1), counts.split(1)
            scaled = (logits - peak[:, None]) / temperature
            kept = logits >= peak[:, None] - widest_gap
            if self.ranked:
                kept &= scaled >= _cutoff(scaled, scaled.topk(self.ranked).values, top_k, top_p)
            scores = scaled + gumbel_noise(seed, positions, logits.shape[-1])
            tokens = scores.masked_fill(~kept, -torch.inf).argmax(dim=-1)
        return tokens.masked_fill(~peak.isfinite(), -1)


def settings(sampling: Sampling, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The last two arguments of `Method.choose`, on the host."""
    reals = sampling.temperature, sampling.widest_gap, sampling.top_p
    counts = _signed(sampling.seed), min(sampling.top_k or vocab_size, vocab_size)
    return torch.tensor(reals, dtype=torch.float32), torch.tensor(counts)


def choose(logits: Tensor, sampling: Sampling, positions: Tensor) -> Tensor:
    size = logits.shape[-1]
    arguments = (upload(x, logits.device) for x in (positions, *settings(sampling, size)))
    return Method.of(sampling, size).choose(logits, *arguments)


def _cutoff(scaled: Tensor, ranked: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    total = scaled.exp().masked_fill(scaled < ranked[:, top_k - 1], 0).sum(dim=-1, keepdim=True)
    is_short = (ranked.exp().cumsum(dim=-1) < top_p * total) | (top_p == 1)
    return ranked.gather(1, torch.minimum(is_short.sum(dim=-1, keepdim=True), top_k - 1))

"""Choosing tokens where the logits are. This mirrors `engine.sampling` and its C++ noise."""

import torch
from torch import Tensor

from blockdraft.engine.sampling import Sampling


def _signed(value: int) -> int:
    """PyTorch has no unsigned arithmetic, but signed products wrap to the same bits."""
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = _signed(0x9E3779B97F4A7C15)


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * _signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shift(x, 27)) * _signed(0x94D049BB133111EB)
    return x ^ _shift(x, 31)


def gumbel_noise(seed: int, positions: Tensor, vocab_size: int) -> Tensor:
    """[positions, vocabulary]"""
    keys = _mix(_mix(torch.full_like(positions, _signed(seed + _GOLDEN))) + positions * _GOLDEN)
    bits = _mix(keys[:, None] + torch.arange(vocab_size, device=positions.device) * _GOLDEN)
    dtype = torch.float32 if positions.is_mps else torch.float64
    uniform = (_shift(bits, 12).to(dtype) + 0.5) * 2.0**-52
    return -torch.log(-torch.log1p(-uniform))


def choose(logits: Tensor, sampling: Sampling, positions: Tensor) -> Tensor:
    """A token for each row of float32 logits, or -1 where they are not finite."""
    peak, tokens = logits.max(dim=-1)
    if not sampling.greedy:
        scaled = (logits - peak[:, None]) / sampling.temperature
        kept = logits >= peak[:, None] - sampling.widest_gap
        if sampling.top_k or sampling.top_p < 1:
            kept &= scaled >= _cutoff(scaled, sampling)
        scores = scaled + gumbel_noise(sampling.seed, positions, logits.shape[-1])
        tokens = scores.masked_fill(~kept, -torch.inf).argmax(dim=-1)
    return tokens.masked_fill(~peak.isfinite(), -1)


def _cutoff(scaled: Tensor, sampling: Sampling) -> Tensor:
    ranked = scaled.topk(min(sampling.top_k or scaled.shape[-1], scaled.shape[-1])).values
    if sampling.top_p == 1:
        return ranked[:, -1:]
    total = scaled.exp().masked_fill(scaled < ranked[:, -1:], 0).sum(dim=-1, keepdim=True)
    last = (ranked.exp().cumsum(dim=-1) < sampling.top_p * total).sum(dim=-1, keepdim=True)
    return ranked.gather(1, last.clamp(max=ranked.shape[-1] - 1))

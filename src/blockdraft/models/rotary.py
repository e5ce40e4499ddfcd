"""Rotary position settings, from either spelling of a config, as frequencies and a scale."""

import math
from dataclasses import dataclass

import numpy as np

from blockdraft.arrays import Array, Floats, Ints
from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields

_KINDS = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_STILL = 1e-20  # A GGUF stops a pair by a huge divisor, which would make slow subnormal numbers.
_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Rotary:
    """Turns element i of a head with element i + len(frequencies), and leaves any others alone."""

    kind: str
    base: float
    frequencies: tuple[float, ...]
    scale: float = 1.0
    query_growth: float = 0.0  # See `query_scales`.
    original_length: int = 1

    @classmethod
    def read(
        cls,
        config: Fields,
        head_dim: int,
        default_base: float | None = 10_000,
        *,
        partial: bool = False,
        growing_queries: bool = False,
    ) -> "Rotary":
        nested = config.section("rope_scaling") or config.section("rope_parameters")
        if any(isinstance(value, dict) for value in nested.values()):
            raise Unsupported("this architecture with rope_parameters for each kind of layer")
        # As in transformers, the original length alone is taken from the top level first.
        outer = {_ORIGINAL: config.values.get(_ORIGINAL)}
        rope = config.overlaid({"rope_type": nested.get("type"), **nested}).overlaid(outer)
        share = rope.number("partial_rotary_factor", 1)
        turning = 1.0  # The share of the pairs that turn at all.
        if rope.values.get("rope_type") == "proportional":
            share, turning = 1, min(share, 1)
        if share != 1 and not partial:
            raise Unsupported("this architecture with a partial_rotary_factor")
        if share > 1 or (dim := int(head_dim * share + 1e-6)) % 2 or not dim:
            raise rope.error("partial_rotary_factor", "a share of a head that has whole pairs")
        base = rope.number("rope_theta", default_base)
        if base <= 1:
            raise rope.error("rope_theta", "above 1")
        frequencies = base ** (-np.arange(0, dim, 2) / dim)
        frequencies[int(turning * dim // 2) :] = 0
        if (kind := rope.values.get("rope_type", "default")) == "mrope":  # Only images differ.
            kind = "default"
        if kind not in _KINDS:
            raise Unsupported(f"the rotary scaling {kind!s:.40}")
        grows = growing_queries and rope.values.get("llama_4_scaling_beta")
        if kind == "default" and not grows:
            return cls(kind, base, tuple(frequencies))

        longest = rope.integer("max_position_embeddings")
        original = rope.integer(_ORIGINAL, longest)
        frequencies, scale = _stretched(rope, kind, frequencies, base, original, longest)
        frequencies[frequencies < _STILL] = 0
        growth = rope.number("llama_4_scaling_beta") if grows else 0
        return cls(kind, base, tuple(frequencies), scale, growth, original)

    def query_scales(self, positions: Ints) -> Floats:
        scales = 1 + self.query_growth * np.log1p(positions // self.original_length)
        return scales.astype(np.float32)

    def angles(self, positions: Ints) -> Floats:
        """[positions, 2 * frequencies]: the cosines, then the sines."""
        phases = positions[..., None].astype(np.float32) * np.array(self.frequencies, np.float32)
        angles: Floats = np.concatenate([np.cos(phases), np.sin(phases)], axis=-1)
        return angles * np.float32(self.scale)


def _stretched(
    rope: Fields, kind: str, frequencies: Array, base: float, original: int, longest: int
) -> tuple[Array, float]:
    """The frequencies for a longer context than the original one, and the angles' scale."""
    if kind in ("default", "proportional"):
        return frequencies / (1 if kind == "default" else rope.number("factor", 1)), 1
    factor = rope.number("factor", longest / original if kind in ("yarn", "longrope") else None)
    if kind == "longrope":
        # Chosen once, by the context. A choice for each pass would tie a row to its companions.
        key = "long_factor" if longest > original else "short_factor"
        scale = math.sqrt(1 + math.log(max(factor, 1), max(original, 2)))
        divisors = rope.numbers(key, len(frequencies))
        return frequencies / divisors, rope.number("attention_factor", scale)

    # The other kinds differ in how much of each frequency is slowed by `factor`.
    slowed, scale = np.ones_like(frequencies), 1.0
    if kind == "llama3":
        turns = original * frequencies / (2 * math.pi)
        slowed -= _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
    elif kind == "yarn":
        slowed = _yarn_ramp(rope, 2 * len(frequencies), base, original)
        scale = rope.number("attention_factor", _yarn_scale(rope, factor))
    return frequencies * (1 - slowed + slowed / factor), scale


def _ramp(x: Array, low: float, high: float) -> Array:
    return np.clip((x - low) / (high - low or 1e-3), 0, 1)


def _yarn_ramp(rope: Fields, head_dim: int, base: float, original: int) -> Array:
    def index_with(turns: float) -> float:
        return head_dim / 2 * math.log(original / (2 * math.pi * turns), base)

    low, high = index_with(rope.number("beta_fast", 32)), index_with(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(head_dim // 2), max(low, 0), min(high, head_dim - 1))


def _yarn_scale(rope: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth

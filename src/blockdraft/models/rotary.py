"""Rotary position settings, from either spelling of a config, as frequencies and a scale."""

import math
from dataclasses import dataclass

import numpy as np

from blockdraft.arrays import Array, Floats, Ints
from blockdraft.formats.fields import Fields

KINDS = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rotary:
    kind: str
    base: float
    frequencies: tuple[float, ...]
    scale: float = 1.0

    @classmethod
    def read(cls, config: Fields, head_dim: int, default_base: float | None = None) -> "Rotary":
        nested = config.section("rope_scaling") or config.section("rope_parameters")
        rope = config.overlaid({"rope_type": nested.get("type"), **nested})
        if rope.number("partial_rotary_factor", 1) != 1:
            raise rope.error("partial_rotary_factor", "1, since partial rotation is not supported")
        base = rope.number("rope_theta", default_base)
        if base <= 1:
            raise rope.error("rope_theta", "above 1")
        frequencies = base ** (-np.arange(0, head_dim, 2) / head_dim)
        kind = rope.choice("rope_type", KINDS, "default")
        if kind == "default":
            return cls(kind, base, tuple(frequencies))

        # The scaled kinds differ in how much of each frequency is slowed by `factor`.
        longest = rope.integer("max_position_embeddings")
        original = rope.integer("original_max_position_embeddings", longest)
        factor = rope.number("factor", longest / original if kind == "yarn" else None)
        slowed, scale = np.ones_like(frequencies), 1.0
        if kind == "llama3":
            turns = original * frequencies / (2 * math.pi)
            slowed -= _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
        elif kind == "yarn":
            slowed = _yarn_ramp(rope, head_dim, base, original)
            scale = rope.number("attention_factor", _yarn_scale(rope, factor))
        return cls(kind, base, tuple(frequencies * (1 - slowed + slowed / factor)), scale)

    def angles(self, positions: Ints) -> Floats:
        """[positions, head_dim]: the cosines, then the sines."""
        phases = positions[..., None].astype(np.float32) * np.array(self.frequencies, np.float32)
        angles: Floats = np.concatenate([np.cos(phases), np.sin(phases)], axis=-1)
        return angles * np.float32(self.scale)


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

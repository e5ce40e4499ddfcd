"""The decoder layer, which target and drafter share, and the buffers that it works in."""

from collections.abc import Sequence

import numpy as np

from blockdraft._kernels import Epilogue, Program
from blockdraft.arrays import Floats, aligned_zeros
from blockdraft.backends.native.linear import Linear
from blockdraft.backends.native.runtime import MAX_ROWS
from blockdraft.backends.native.weights import Weights
from blockdraft.models.decoder import DecoderConfig

_FLOATS_PER_LINE = 16


def buffer(width: int) -> Floats:
    # Rows start on a cache line, an odd number of lines apart so that they share no cache set.
    stride = (-(-width // _FLOATS_PER_LINE) | 1) * _FLOATS_PER_LINE
    return aligned_zeros((MAX_ROWS, stride), np.float32)[:, :width]


class Activations:
    """One row per token of a pass. Every layer reuses these."""

    def __init__(self, config: DecoderConfig) -> None:
        self.residual = buffer(config.hidden_size)
        self.normed = buffer(config.hidden_size)
        self.filtered = buffer(config.hidden_size)
        self.qkv = buffer((config.heads + 2 * config.kv_heads) * config.head_dim)
        self.attended = buffer(config.heads * config.head_dim)
        self.gated = buffer(config.mlp_size)
        self.angles = buffer(config.head_dim)
        self._rotary = config.rotary
        self._table = self.angles[:0]

    def set_positions(self, positions: Sequence[int]) -> None:
        # A table computes each position once, so its angles cannot vary between passes.
        while (known := len(self._table)) <= max(positions):
            more = self._rotary.angles(np.arange(known, 2 * known + 512))
            self._table = np.concatenate([self._table, more])
        self.angles[: len(positions)] = self._table[positions]


class Residual:
    """The way into and out of a sublayer: a norm before it, and a sum after it."""

    def __init__(self, norm: Floats, eps: float) -> None:
        self._norm, self._eps = norm, eps

    def enter(self, program: Program, x: Activations) -> Floats:
        program.norm(x.residual, self._norm, self._eps, x.normed)
        return x.normed

    def leave(self, program: Program, x: Activations, projection: Linear, inner: Floats) -> None:
        projection.record(program, inner, x.residual, Epilogue.ADD)


class ConvolvedResidual(Residual):
    """DFlash 2 filters both what enters a sublayer and what leaves it."""

    def __init__(self, norm: Floats, eps: float, base: Floats, projection: Linear) -> None:
        super().__init__(norm, eps)
        self._base, self._projection = base, projection
        self._deltas = buffer(projection.outputs)
        self._delta_in, self._delta_out = np.hsplit(self._deltas, 2)

    def enter(self, program: Program, x: Activations) -> Floats:
        normed = super().enter(program, x)
        self._projection.record(program, normed, self._deltas)
        program.convolve(normed, self._base[0], self._delta_in, x.filtered, Epilogue.STORE)
        return x.filtered

    def leave(self, program: Program, x: Activations, projection: Linear, inner: Floats) -> None:
        projection.record(program, inner, x.filtered)
        program.convolve(x.filtered, self._base[1], self._delta_out, x.residual, Epilogue.ADD)


class DecoderLayer:
    def __init__(self, config: DecoderConfig, weights: Weights, prefix: str, index: int) -> None:
        self._config, self._index = config, index
        layer, tensors = f"{prefix}layers.{index}", weights.tensors

        def linear(*names: str, gated: bool = False) -> Linear:
            return weights.linear(*(f"{layer}.{name}" for name in names), gated=gated)

        def residual(norm: str, conv: str) -> Residual:
            weight = tensors.floats(f"{layer}.{norm}.weight")
            if f"{layer}.{conv}.base_kernel" not in tensors:
                return Residual(weight, config.eps)
            base = tensors.floats(f"{layer}.{conv}.base_kernel")
            return ConvolvedResidual(weight, config.eps, base, linear(f"{conv}.kernel_projection"))

        self._around_attention = residual("input_layernorm", "attention_conv")
        self._qkv_proj = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self._q_norm, self._k_norm = (
            tensors.floats(f"{layer}.self_attn.{name}.weight") if config.qk_norm else None
            for name in ("q_norm", "k_norm")
        )
        self._o_proj = linear("self_attn.o_proj")
        self._around_mlp = residual("post_attention_layernorm", "mlp_conv")
        self._gate_up_proj = linear("mlp.gate_proj", "mlp.up_proj", gated=True)
        self._down_proj = linear("mlp.down_proj")

    def record(self, program: Program, x: Activations, *, window: int, causal: bool) -> None:
        self._qkv_proj.record(program, self._around_attention.enter(program, x), x.qkv)
        self.record_caching(program, x.qkv, x.angles)
        program.attend(x.qkv, x.attended, self._config.kv_heads, self._index, window, causal)
        self._around_attention.leave(program, x, self._o_proj, x.attended)

        normed = self._around_mlp.enter(program, x)
        self._gate_up_proj.record(program, normed, x.gated, Epilogue.SWIGLU)
        self._around_mlp.leave(program, x, self._down_proj, x.gated)

    def record_caching(self, program: Program, qkv: Floats, angles: Floats) -> None:
        """Rotate `qkv`, which may be without queries, and cache its keys and values."""
        config = self._config
        program.rotate(
            qkv, angles, config.kv_heads, self._index, self._q_norm, self._k_norm, config.eps
        )

"""A spec's layer as operations of a program. Targets and drafters share it."""

from typing import Any

import numpy as np

from blockdraft._kernels import Epilogue, PackedMatrix, Program
from blockdraft.arrays import Floats
from blockdraft.backends.native.activations import Activations, buffer
from blockdraft.backends.native.packing import Packer
from blockdraft.models.spec import Attention, Branch, Layer, Mlp

_GATES = {"silu": Epilogue.SWIGLU, "gelu_tanh": Epilogue.GEGLU}


class Residual:
    """The way into and out of a branch: a norm before it, and a sum after it."""

    def __init__(self, branch: Branch[Any], packer: Packer) -> None:
        self._branch, self._norm = branch, packer.norm(branch.norm)
        if branch.post_norm:
            self._post_norm = packer.norm(branch.post_norm) * np.float32(branch.scale)

    def enter(self, program: Program, x: Activations) -> Floats:
        program.norm(x.residual, self._norm, self._branch.norm.eps, x.normed)
        return x.normed

    def leave(self, program: Program, x: Activations, last: PackedMatrix, inner: Floats) -> None:
        if post_norm := self._branch.post_norm:
            program.linear(inner, [last], x.filtered)
            program.norm(x.filtered, self._post_norm, post_norm.eps, x.residual, Epilogue.ADD)
        else:
            program.linear(inner, [last], x.residual, Epilogue.ADD, scale=self._branch.scale)


class ConvolvedResidual(Residual):
    """DFlash 2 filters both what enters a branch and what leaves it."""

    def __init__(self, branch: Branch[Any], packer: Packer, module: str) -> None:
        super().__init__(branch, packer)
        self._base = packer.checkpoint.floats(f"{module}.base_kernel")
        self._projection = packer.module(f"{module}.kernel_projection")
        self._deltas = buffer(self._projection.outputs)
        self._delta_in, self._delta_out = np.hsplit(self._deltas, 2)

    def enter(self, program: Program, x: Activations) -> Floats:
        normed = super().enter(program, x)
        program.linear(normed, [self._projection], self._deltas)
        program.convolve(normed, self._base[0], self._delta_in, x.filtered, Epilogue.STORE)
        return x.filtered

    def leave(self, program: Program, x: Activations, last: PackedMatrix, inner: Floats) -> None:
        program.linear(inner, [last], x.filtered)
        program.convolve(x.filtered, self._base[1], self._delta_out, x.residual, Epilogue.ADD)


class AttentionBranch:
    def __init__(
        self, branch: Branch[Attention], packer: Packer, place: tuple[int, int, int, int]
    ) -> None:
        self._spec = spec = branch.body
        self._place = place
        self.residual = Residual(branch, packer)
        self._qkv = [packer.matrix(part, branch.norm) for part in (spec.q, spec.k, spec.v)]
        self._head_norms = [packer.norm(x) if x else None for x in (spec.q_norm, spec.k_norm)]
        self._o = packer.matrix(spec.o)

    def record(self, program: Program, x: Activations, *, causal: bool = True) -> None:
        spec, attended = self._spec, x.scratch("attended", self._spec.q.outputs)
        qkv = self._record_heads(program, x, self.residual.enter(program, x), self._qkv)
        program.attend(
            *(qkv, self._place, attended),
            window=spec.window,
            causal=causal,
            scale=spec.scale,
            cap=spec.cap,
        )
        self.residual.leave(program, x, self._o, attended)

    def record_context(self, program: Program, x: Activations, inputs: Floats) -> None:
        """Only cache the keys and values of `inputs`."""
        self._record_heads(program, x, inputs, self._qkv[1:])

    def _record_heads(
        self, program: Program, x: Activations, inputs: Floats, matrices: list[PackedMatrix]
    ) -> Floats:
        spec, heads = self._spec, x.scratch("heads", sum(matrix.outputs for matrix in matrices))
        program.linear(inputs, matrices, heads)
        at = spec.rotary and x.positions(spec.rotary)
        angles, query_scales = (at.angles, at.query_scales) if at else (None, None)
        q_norm, k_norm = self._head_norms
        eps = spec.k_norm.eps if spec.k_norm else 0
        program.rotate(heads, self._place, angles, query_scales, q_norm, k_norm, eps)
        return heads


class MlpBranch:
    def __init__(self, branch: Branch[Mlp], packer: Packer) -> None:
        self._spec = spec = branch.body
        self.residual = Residual(branch, packer)
        self._gate_and_up = [packer.matrix(part, branch.norm) for part in (spec.gate, spec.up)]
        self._down = packer.matrix(spec.down)

    def record(self, program: Program, x: Activations) -> None:
        normed, gated = self.residual.enter(program, x), x.scratch("gated", self._spec.up.outputs)
        program.linear(normed, self._gate_and_up, gated, _GATES[self._spec.activation])
        self.residual.leave(program, x, self._down, gated)


class DecoderLayer:
    def __init__(self, spec: Layer, packer: Packer, place: tuple[int, int, int, int]) -> None:
        self.mixer = AttentionBranch(spec.mixer, packer, place)
        self.feed_forward = MlpBranch(spec.feed_forward, packer)

    def record(self, program: Program, x: Activations, *, causal: bool = True) -> None:
        self.mixer.record(program, x, causal=causal)
        self.feed_forward.record(program, x)

"""Attention, over the cache of keys and values."""

from typing import Any

import numpy as np

from blockdraft._kernels import Activation, PackedMatrix, Program
from blockdraft.arrays import Floats
from blockdraft.backends.native.activations import Activations
from blockdraft.backends.native.cache import Place
from blockdraft.backends.native.layers.residual import Residual
from blockdraft.backends.native.packing import Packer
from blockdraft.models.spec import Attention, Branch


class AttentionBranch:
    def __init__(self, branch: Branch[Any], packer: Packer, place: Place) -> None:
        spec: Attention = branch.body
        self._spec, self._place, self._caches = spec, place, spec.source_layer is None
        self.residual = Residual(branch, packer)
        self.causal = True
        read = (spec.gate, spec.q, *(spec.k, spec.v) * self._caches)
        self._inputs = [packer.matrix(part, branch.norm) for part in read if part]
        self._q_norm = packer.norm(spec.q_norm) if spec.q_norm else None
        self._k_norm = packer.norm(spec.k_norm) if spec.k_norm and self._caches else None
        self._sinks = packer.tensor(spec.sinks) if spec.sinks else None
        self._o = packer.matrix(spec.o)

    def record(self, program: Program, x: Activations) -> None:
        spec, attended = self._spec, x.scratch("attended", self._spec.q.outputs)
        gates = spec.gate.outputs if spec.gate else 0
        projected = x.scratch("heads", gates + spec.q.outputs + 2 * spec.k.outputs)
        _project(program, self.residual.enter(program, x), self._inputs, projected)
        self._record_rotation(program, x, qkv := projected[:, gates:])
        program.attend(
            *(qkv, self._place, attended),
            window=spec.window,
            causal=self.causal,
            scale=spec.scale,
            cap=spec.cap,
            sinks=self._sinks,
        )
        if gates:
            program.gate(attended, projected[:, :gates], attended, Activation.SIGMOID)
        self.residual.leave(program, x, self._o, attended)

    def record_context(self, program: Program, x: Activations, inputs: Floats) -> None:
        """Only cache the keys and values of `inputs`."""
        keys_and_values = x.scratch("heads", 2 * self._spec.k.outputs)
        _project(program, inputs, self._inputs[-2:], keys_and_values)
        self._record_rotation(program, x, keys_and_values)

    def _record_rotation(self, program: Program, x: Activations, heads: Floats) -> None:
        spec = self._spec
        eps = spec.q_norm.eps if spec.q_norm else 0
        if spec.norms_values and self._caches:
            values = heads[:, -spec.v.outputs :]
            program.norm(values, np.ones(spec.head_dim, np.float32), eps, values)
        at = spec.rotary and x.positions(spec.rotary)
        angles, query_scales = (at.angles, at.query_scales) if at else (None, None)
        norms = self._q_norm, self._k_norm
        program.rotate(heads, self._place, angles, query_scales, *norms, eps, caches=self._caches)


def _project(program: Program, x: Floats, matrices: list[PackedMatrix], out: Floats) -> None:
    program.linear(x, matrices, out[:, : sum(matrix.outputs for matrix in matrices)])

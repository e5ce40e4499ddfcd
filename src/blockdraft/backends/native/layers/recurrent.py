"""The mixers that keep a state of fixed size. csrc/ops/recurrent.h says how it follows a tree."""

from typing import Any

import numpy as np

from blockdraft._kernels import Activation, Program
from blockdraft.arrays import Floats
from blockdraft.backends.native.activations import Activations
from blockdraft.backends.native.layers.residual import Residual
from blockdraft.backends.native.packing import Packer
from blockdraft.models.spec import Branch, DeltaNet, ShortConvolution, Tensor


class DeltaBranch:
    def __init__(self, branch: Branch[Any], packer: Packer) -> None:
        spec: DeltaNet = branch.body
        self._spec, self.residual = spec, Residual(branch, packer)
        read = spec.qkv, spec.z, spec.strength, spec.time
        self._inputs = [packer.matrix(part, branch.norm) for part in read]
        self._taps, self._norm = _taps(packer, spec.convolution), packer.norm(spec.norm)
        self._rates = np.exp(packer.tensor(spec.log_rates))
        self._time_biases = packer.tensor(spec.time_biases)
        self._o = packer.matrix(spec.o)

    def record(self, program: Program, x: Activations) -> None:
        spec, ends = self._spec, np.cumsum([matrix.outputs for matrix in self._inputs])
        projected = x.scratch("heads", int(ends[-1]))
        qkv, z, gates = np.hsplit(projected, ends[:2])
        mixed, recalled = (
            x.scratch("mixed", spec.qkv.outputs),
            x.scratch("attended", spec.z.outputs),
        )

        program.linear(self.residual.enter(program, x), self._inputs, projected)
        program.filter(qkv, self._taps, None, mixed)
        program.gate(mixed, mixed, mixed, Activation.SIGMOID)
        program.delta(
            *(mixed, gates, self._rates, self._time_biases, recalled),
            key_heads=spec.key_heads,
            tiled=spec.tiled,
        )
        program.norm(recalled, self._norm, spec.norm.eps, recalled)
        program.gate(recalled, z, recalled, Activation.SILU)
        self.residual.leave(program, x, self._o, recalled)


class ConvolutionBranch:
    def __init__(self, branch: Branch[Any], packer: Packer) -> None:
        spec: ShortConvolution = branch.body
        self.residual = Residual(branch, packer)
        self._inner, self._o = packer.matrix(spec.inner, branch.norm), packer.matrix(spec.o)
        self._taps = _taps(packer, spec.convolution)
        self._bias = packer.tensor(spec.bias) if spec.bias else None

    def record(self, program: Program, x: Activations) -> None:
        b, c, u = np.hsplit(projected := x.scratch("heads", self._inner.outputs), 3)
        program.linear(self.residual.enter(program, x), [self._inner], projected)
        program.gate(u, b, u)
        program.filter(u, self._taps, self._bias, b)
        program.gate(b, c, b)
        self.residual.leave(program, x, self._o, b)


def _taps(packer: Packer, convolution: Tensor) -> Floats:
    return np.ascontiguousarray(packer.tensor(convolution)[:, 0].T)

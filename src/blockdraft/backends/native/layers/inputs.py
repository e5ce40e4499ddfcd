"""Gemma 4's second embedding, of which each layer reads a part."""

import numpy as np

from blockdraft._kernels import Activation, Epilogue, Program
from blockdraft.arrays import Ints
from blockdraft.backends.native.activations import Activations, buffer
from blockdraft.backends.native.packing import Packer
from blockdraft.formats.table import Table
from blockdraft.models.spec import InputBranch, LayerInputs


class LayerEmbedding:
    def __init__(self, spec: LayerInputs, packer: Packer, x: Activations) -> None:
        self._spec = spec
        self._table = Table(packer.checkpoint.weight(spec.table.name))
        self._projection = packer.matrix(spec.projection)
        self._norm = packer.norm(spec.norm) * np.float32(0.5**0.5)
        self._rows = x.layer_inputs = buffer(spec.projection.outputs)

    def embed(self, tokens: Ints) -> None:
        scale = (self._spec.norm.size / 2) ** 0.5
        np.multiply(self._table[tokens].floats(), scale, out=self._rows[: len(tokens)])

    def record(self, program: Program, x: Activations) -> None:
        spec, projected = self._spec, x.scratch("layer inputs", self._projection.outputs)
        program.linear(
            x.residual, [self._projection], projected, scale=spec.projection.inputs**-0.5
        )
        program.norm(projected, self._norm, spec.norm.eps, self._rows, Epilogue.ADD)


class LayerInputBranch:
    def __init__(self, spec: InputBranch, packer: Packer, index: int) -> None:
        self._gate, self._down = packer.matrix(spec.gate), packer.matrix(spec.down)
        self._norm, self._eps = packer.norm(spec.norm), spec.norm.eps
        self._columns = slice(index * spec.gate.outputs, (index + 1) * spec.gate.outputs)

    def record(self, program: Program, x: Activations) -> None:
        program.linear(x.residual, [self._gate], gated := x.scratch("gated", self._gate.outputs))
        program.gate(x.layer_inputs[:, self._columns], gated, gated, Activation.GELU)
        program.linear(gated, [self._down], x.filtered)
        program.norm(x.filtered, self._norm, self._eps, x.residual, Epilogue.ADD)

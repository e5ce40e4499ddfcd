"""How a branch meets the residual stream."""

from typing import Any

import numpy as np

from blockdraft._kernels import Epilogue, PackedMatrix, Program
from blockdraft.arrays import Floats
from blockdraft.backends.native.activations import Activations, buffer, constant
from blockdraft.backends.native.packing import Packer
from blockdraft.models.spec import Branch


class Residual:
    """A norm before the branch, and a sum after it."""

    def __init__(self, branch: Branch[Any], packer: Packer) -> None:
        self._branch, self._norm = branch, packer.norm(branch.norm)
        if branch.post_norm:
            self._post_norm = packer.norm(branch.post_norm) * np.float32(branch.scale)

    def enter(self, program: Program, x: Activations) -> Floats:
        program.norm(x.residual, self._norm, self._branch.norm.eps, x.normed)
        return x.normed

    def leave(self, program: Program, x: Activations, last: PackedMatrix, inner: Floats) -> None:
        if self._branch.post_norm:
            program.linear(inner, [last], x.filtered)
            self.add(program, x, x.filtered)
        else:
            program.linear(inner, [last], x.residual, Epilogue.ADD, scale=self._branch.scale)

    def add(self, program: Program, x: Activations, result: Floats) -> None:
        if post_norm := self._branch.post_norm:
            program.norm(result, self._post_norm, post_norm.eps, x.residual, Epilogue.ADD)
        else:
            program.gate(result, constant(self._branch.scale), x.residual, epilogue=Epilogue.ADD)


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

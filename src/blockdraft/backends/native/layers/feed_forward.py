"""The branches that see each token alone: an MLP, or a mixture of them."""

from typing import Any

import numpy as np

from blockdraft._kernels import Activation, Epilogue, Program
from blockdraft.arrays import Floats
from blockdraft.backends.native.activations import Activations, constant
from blockdraft.backends.native.layers.residual import Residual
from blockdraft.backends.native.packing import Packer
from blockdraft.models.spec import Branch, Experts, Mlp, Norm

_GATES = {
    "silu": Epilogue.SWIGLU,
    "gelu_tanh": Epilogue.GEGLU,
    "clipped_silu": Epilogue.CLIPPED_SWIGLU,
}


class _PackedMlp:
    def __init__(self, spec: Mlp, packer: Packer, norm: Norm) -> None:
        self.gate_and_up = [packer.matrix(part, norm) for part in (spec.gate, spec.up)]
        self.down = packer.matrix(spec.down)
        self.inner, self.epilogue = spec.up.outputs, _GATES[spec.activation]

    def record_gating(self, program: Program, x: Activations, normed: Floats) -> Floats:
        gated = x.scratch("gated", self.inner)
        program.linear(normed, self.gate_and_up, gated, self.epilogue)
        return gated


class MlpBranch:
    def __init__(self, branch: Branch[Any], packer: Packer) -> None:
        self.residual = Residual(branch, packer)
        self._mlp = _PackedMlp(branch.body, packer, branch.norm)

    def record(self, program: Program, x: Activations) -> None:
        gated = self._mlp.record_gating(program, x, self.residual.enter(program, x))
        self.residual.leave(program, x, self._mlp.down, gated)


def _routing(spec: Experts, packer: Packer) -> dict[str, Any]:
    """The vectors with which `Program.experts` chooses and weights the experts."""
    if not (sigmoid := spec.sigmoid):
        return {"scales": packer.tensor(spec.scales) if spec.scales else None}
    zeros = np.zeros(spec.router.outputs, np.float32)
    biases = packer.tensor(sigmoid.biases) if sigmoid.biases else zeros
    return {"scales": np.full_like(zeros, sigmoid.scale), "sigmoid_biases": biases}


class ExpertsBranch:
    def __init__(self, branch: Branch[Any], packer: Packer) -> None:
        spec: Experts = branch.body
        self._spec, self.residual, norms = spec, Residual(branch, packer), spec.norms
        self._router = packer.matrix(spec.router)
        self._experts = _PackedMlp(spec.experts, packer, norms.before if norms else branch.norm)
        self._routing = _routing(spec, packer)
        self._shared = _PackedMlp(spec.shared, packer, branch.norm) if spec.shared else None
        self._shared_gate = packer.matrix(spec.shared_gate) if spec.shared_gate else None
        if norms:
            self._router_norm = packer.tensor(norms.router) * np.float32(spec.router.inputs**-0.5)
            self._norms = [*map(packer.norm, (norms.before, norms.after, norms.after_shared))]

    def record(self, program: Program, x: Activations) -> None:
        spec, experts, total = self._spec, self._experts, x.filtered
        normed = routed = self.residual.enter(program, x)
        logits = x.scratch("router", self._router.outputs)
        if spec.norms:
            routed, eps = x.scratch("routed", spec.router.inputs), spec.norms.before.eps
            program.norm(x.residual, self._router_norm, eps, routed)
        program.linear(routed, [self._router], logits)
        if spec.norms:
            program.norm(x.residual, self._norms[0], eps, routed)
        program.experts(
            *(routed, logits, [*experts.gate_and_up, experts.down], total, experts.epilogue),
            inner=experts.inner,
            chosen=spec.chosen,
            renormalise=spec.renormalise,
            **self._routing,
        )
        if self._shared:
            self._add_shared(program, x, self._shared, normed, total)
        self.residual.add(program, x, total)

    def _add_shared(
        self, program: Program, x: Activations, mlp: _PackedMlp, normed: Floats, total: Floats
    ) -> None:
        shared = x.scratch("shared", mlp.down.outputs)
        program.linear(mlp.record_gating(program, x, normed), [mlp.down], shared)
        if norms := self._spec.norms:
            program.norm(total, self._norms[1], norms.after.eps, total)
            program.norm(shared, self._norms[2], norms.after_shared.eps, shared)
        if self._shared_gate:
            program.linear(normed, [self._shared_gate], gate := x.scratch("shared gate", 1))
            program.gate(shared, gate, total, Activation.SIGMOID, Epilogue.ADD)
        else:
            program.gate(shared, constant(1), total, epilogue=Epilogue.ADD)

"""A spec's layer as operations of a program. Targets and drafters share it."""

from blockdraft._kernels import Program
from blockdraft.backends.native.activations import Activations, constant
from blockdraft.backends.native.cache import Place
from blockdraft.backends.native.layers.attention import AttentionBranch
from blockdraft.backends.native.layers.feed_forward import ExpertsBranch, MlpBranch
from blockdraft.backends.native.layers.inputs import LayerInputBranch
from blockdraft.backends.native.layers.recurrent import ConvolutionBranch, DeltaBranch
from blockdraft.backends.native.packing import Packer
from blockdraft.models.spec import Attention, DeltaNet, Layer, Mlp


class DecoderLayer:
    def __init__(self, spec: Layer, packer: Packer, place: Place | None, index: int = 0) -> None:
        self.mixer: AttentionBranch | DeltaBranch | ConvolutionBranch
        if isinstance(mixer := spec.mixer.body, Attention):
            assert place
            self.mixer = AttentionBranch(spec.mixer, packer, place)
        else:
            kind = DeltaBranch if isinstance(mixer, DeltaNet) else ConvolutionBranch
            self.mixer = kind(spec.mixer, packer)
        dense = isinstance(spec.feed_forward.body, Mlp)
        self.feed_forward = (MlpBranch if dense else ExpertsBranch)(spec.feed_forward, packer)
        self._from_input = (
            LayerInputBranch(spec.from_input, packer, index) if spec.from_input else None
        )
        self._scale = constant(packer.tensor(spec.scale)[0]) if spec.scale else None
        self._norm = (packer.norm(spec.norm), spec.norm.eps) if spec.norm else None

    def record(self, program: Program, x: Activations) -> None:
        if self._norm:
            program.norm(x.residual, *self._norm, x.residual)
        self.mixer.record(program, x)
        self.feed_forward.record(program, x)
        if self._from_input:
            self._from_input.record(program, x)
        if self._scale is not None:
            program.gate(x.residual, self._scale, x.residual)

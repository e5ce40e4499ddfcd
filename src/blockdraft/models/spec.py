"""What a model computes, and the names of its tensors. A back end needs to know nothing else.

    x = embedding[token] * embedding_scale
    for each layer, for its mixer and then its feed-forward:
        x += scale * post_norm(body(norm(x)))
    logits = cap(head(norm(x)) * logit_scale)

A cap c is c * tanh(x / c), and 0 stands for none.
"""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from typing import Generic, Literal, TypeVar

import numpy as np

from blockdraft.arrays import Ints
from blockdraft.formats.weights import Shapes
from blockdraft.models.rotary import Rotary

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# `clipped_silu` is gpt-oss's: g * sigmoid(1.702 g) * (up + 1), with g at most 7 and up within ±7.
Activation = Literal["silu", "gelu_tanh", "clipped_silu"]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]

    def shapes(self) -> Shapes:
        return {self.name: self.shape}


@dataclass(frozen=True)
class Norm:
    """RMS norm, times `offset` plus its weight."""

    module: str
    size: int
    eps: float
    offset: float = 0

    @classmethod
    def weightless(cls, size: int, eps: float) -> "Norm":
        return cls("", size, eps, offset=1)

    def shapes(self) -> Shapes:
        return {f"{self.module}.weight": (self.size,)} if self.module else {}


@dataclass(frozen=True)
class Projection:
    """A linear layer. If a module fuses several, each has some of its rows."""

    module: str
    outputs: int
    inputs: int
    bias: bool = False
    rows_before: int = 0
    rows_after: int = 0
    groups: int = 1  # The module repeats that pattern so often, each time with some of the outputs.
    experts: int = 0  # If set, the module has a matrix for each.
    order: tuple[int, ...] = ()  # If set, which of its own rows gives each output.

    @property
    def stored_rows(self) -> int:
        return self.outputs + self.groups * (self.rows_before + self.rows_after)

    @property
    def rows(self) -> slice | Ints:
        own = slice(self.rows_before, self.rows_before + self.outputs // self.groups)
        if self.groups == 1 and not self.order:
            return own
        rows = np.arange(self.stored_rows).reshape(self.groups, -1)[:, own].ravel()
        return rows[list(self.order)] if self.order else rows

    def shapes(self) -> Shapes:
        rows = (self.experts, self.stored_rows) if self.experts else (self.stored_rows,)
        bias: Shapes = {f"{self.module}.bias": rows} if self.bias else {}
        return {f"{self.module}.weight": (*rows, self.inputs)} | bias


Part = Tensor | Norm | Projection


@dataclass(frozen=True)
class Attention:
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    head_dim: int
    scale: float  # Of the scores, before their cap.
    rotary: Rotary | None
    window: int = 0  # A token sees so many, itself included; 0 for all.
    cap: float = 0
    q_norm: Norm | None = None  # Of each head.
    k_norm: Norm | None = None
    norms_values: bool = False  # As keys are, but without a weight.
    sinks: Tensor | None = None  # For each head, a score that has no value.
    gate: Projection | None = None  # Its sigmoid multiplies what enters `o`.
    source_layer: int | None = None  # Whose keys and values it reads. It then stores no k and v.

    @property
    def kv_heads(self) -> int:
        return self.k.outputs // self.head_dim


@dataclass(frozen=True)
class DeltaNet:
    """o(norm(delta(silu(convolve(qkv(x))))) * silu(z(x))), where each head keeps a matrix S:

    S *= exp(-exp(log_rates) * softplus(time(x) + time_biases))
    S += k * sigmoid(strength(x)) * (v - k S), and delta is q S.
    """

    qkv: Projection
    z: Projection
    strength: Projection
    time: Projection
    o: Projection
    convolution: Tensor  # [channels, 1, taps]
    log_rates: Tensor
    time_biases: Tensor
    norm: Norm  # Of each head.
    key_heads: int
    tiled: bool  # Whether value heads take the key heads in turn, rather than in groups.


@dataclass(frozen=True)
class ShortConvolution:
    """o(c * convolve(b * u)), where b, c and u are the thirds of `inner(x)`."""

    inner: Projection
    o: Projection
    convolution: Tensor  # [channels, 1, taps]
    bias: Tensor | None


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x))"""

    gate: Projection
    up: Projection
    down: Projection
    activation: Activation


@dataclass(frozen=True)
class ExpertNorms:
    """Gemma 4's router and experts each norm the residual, and both kinds of MLP their results."""

    router: Tensor  # The weight of a norm whose result is also divided by the root of its size.
    before: Norm
    after: Norm
    after_shared: Norm


@dataclass(frozen=True)
class SigmoidRouting:
    """In place of the softmax, each expert's weight is the sigmoid of its score, times `scale`."""

    biases: Tensor | None  # They are added to the sigmoids only to choose the experts.
    scale: float


@dataclass(frozen=True)
class Experts:
    """The `chosen` experts that the router scores highest, weighted by its softmax."""

    router: Projection
    experts: Mlp
    chosen: int
    renormalise: bool  # Whether the weights of the chosen are divided by their sum.
    scales: Tensor | None = None  # For each expert.
    shared: Mlp | None = None  # It is added for every token,
    shared_gate: Projection | None = None  # times the sigmoid of this.
    norms: ExpertNorms | None = None
    sigmoid: SigmoidRouting | None = None


Body = TypeVar("Body", covariant=True)
Mixer = Attention | DeltaNet | ShortConvolution


@dataclass(frozen=True)
class Branch(Generic[Body]):
    norm: Norm
    body: Body
    post_norm: Norm | None = None
    scale: float = 1


@dataclass(frozen=True)
class InputBranch:
    """x += norm(down(gelu(gate(x)) * this layer's part of the `LayerInputs`))"""

    gate: Projection
    down: Projection
    norm: Norm


@dataclass(frozen=True)
class LayerInputs:
    """(table[token] * √size + norm(projection(x) / √hidden)) / √2, with `size` for each layer."""

    table: Tensor
    projection: Projection
    norm: Norm


@dataclass(frozen=True)
class Layer:
    mixer: Branch[Mixer]  # The only part that sees other tokens, and keeps a state.
    feed_forward: Branch[Mlp | Experts]
    from_input: InputBranch | None = None
    scale: Tensor | None = None  # One number, which multiplies all of x at the end.
    norm: Norm | None = None  # Of x itself, at the start.


@dataclass(frozen=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[Layer, ...]
    norm: Norm
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_cap: float = 0
    layer_inputs: LayerInputs | None = None

    @property
    def head(self) -> Projection:
        return Projection(HEAD.removesuffix(".weight"), self.vocab_size, self.hidden_size)

    def shapes(self) -> Shapes:
        """A tied head is listed too: it is the embedding under another name."""
        return (
            {EMBEDDING: (self.vocab_size, self.hidden_size)} | shapes_in(self) | self.head.shapes()
        )

    def spare_tensors(self) -> list[str]:
        """A checkpoint may still hold the keys and values of layers that read another's."""
        mixers = [layer.mixer.body for layer in self.layers]
        sharing = [x for x in mixers if isinstance(x, Attention) and x.source_layer is not None]
        return list(shapes_in(tuple((x.k, x.v, x.k_norm) for x in sharing)))


def parts_in(spec: object) -> Iterator[Part]:
    """All that has tensors, in a spec or in any piece of one."""
    if isinstance(spec, Part):
        yield spec
    elif isinstance(spec, Attention) and spec.source_layer is not None:
        yield from parts_in((spec.q, spec.o, spec.q_norm, spec.sinks, spec.gate))
    elif isinstance(spec, tuple) or (is_dataclass(spec) and not isinstance(spec, Rotary)):
        for inner in spec if isinstance(spec, tuple) else vars(spec).values():
            yield from parts_in(inner)


def shapes_in(spec: object) -> Shapes:
    return {name: shape for part in parts_in(spec) for name, shape in part.shapes().items()}

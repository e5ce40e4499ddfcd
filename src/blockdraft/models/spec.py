"""What a model computes, and the names of its tensors. A back end needs to know nothing else.

    x = embedding[token] * embedding_scale
    for each layer, for its mixer and then its feed-forward:
        x += scale * post_norm(body(norm(x)))
    logits = cap(head(norm(x)) * logit_scale)

A cap c is c * tanh(x / c), and 0 stands for none.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from blockdraft.formats.weights import Shapes
from blockdraft.models.rotary import Rotary

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Norm:
    """RMS norm, times `offset` plus its weight."""

    module: str
    size: int
    eps: float
    offset: float = 0

    def shapes(self) -> Shapes:
        return {f"{self.module}.weight": (self.size,)}


@dataclass(frozen=True)
class Projection:
    """A linear layer. If a module fuses several, each has some of its rows."""

    module: str
    outputs: int
    inputs: int
    bias: bool = False
    rows_before: int = 0
    rows_after: int = 0

    @property
    def rows(self) -> slice:
        return slice(self.rows_before, self.rows_before + self.outputs)

    def shapes(self) -> Shapes:
        rows = self.rows.stop + self.rows_after
        bias: Shapes = {f"{self.module}.bias": (rows,)} if self.bias else {}
        return {f"{self.module}.weight": (rows, self.inputs)} | bias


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

    @property
    def kv_heads(self) -> int:
        return self.k.outputs // self.head_dim


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x))"""

    gate: Projection
    up: Projection
    down: Projection
    activation: Literal["silu", "gelu_tanh"]


Body = TypeVar("Body", Attention, Mlp)


@dataclass(frozen=True)
class Branch(Generic[Body]):
    norm: Norm
    body: Body
    post_norm: Norm | None = None
    scale: float = 1


@dataclass(frozen=True)
class Layer:
    mixer: Branch[Attention]  # The only part that sees other tokens, and keeps a state.
    feed_forward: Branch[Mlp]

    def parts(self) -> Iterator[Norm | Projection]:
        for branch in (self.mixer, self.feed_forward):
            every = (branch.norm, *vars(branch.body).values(), branch.post_norm)
            yield from (part for part in every if isinstance(part, Norm | Projection))

    def shapes(self) -> Shapes:
        return {name: shape for part in self.parts() for name, shape in part.shapes().items()}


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

    @property
    def head(self) -> Projection:
        return Projection(HEAD.removesuffix(".weight"), self.vocab_size, self.hidden_size)

    def shapes(self) -> Shapes:
        """A tied head is listed too: it is the embedding under another name."""
        shapes: Shapes = {EMBEDDING: (self.vocab_size, self.hidden_size)}
        for layer in self.layers:
            shapes |= layer.shapes()
        return shapes | self.norm.shapes() | self.head.shapes()

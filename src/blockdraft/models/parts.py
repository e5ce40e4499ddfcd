"""Llama's parts, at the sizes that a config gives. A family says only how it differs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Attention, Branch, Layer, Mlp, ModelSpec, Norm, Projection

_LARGEST = 4096  # Of the sizes that take memory before any tensor can contradict them.
_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True)
class Parts:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: int
    eps: float
    activation: Literal["silu", "gelu_tanh"]
    prefix: str = field(default="model.", kw_only=True)
    norm_offset: float = field(default=0, kw_only=True)

    @classmethod
    def read(cls, config: Fields, **others: Any) -> Self:
        hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"a divisor of the {heads} query heads")
        head_dim = config.integer("head_dim", hidden_size // heads, maximum=_LARGEST)
        if head_dim % 2:
            raise config.error("head_dim", "even")
        if (activation := str(config.values.get("hidden_act", "silu"))) not in _ACTIVATIONS:
            raise Unsupported(f"the activation {activation:.40}")
        return cls(
            vocab_size=config.integer("vocab_size"),
            hidden_size=hidden_size,
            mlp_size=config.integer("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            layers=layer_count(config),
            eps=config.number("rms_norm_eps", 1e-6),
            activation=_ACTIVATIONS[activation],
            **others,
        )

    def module(self, layer: int, name: str) -> str:
        return f"{self.prefix}layers.{layer}.{name}"

    def norm(self, layer: int, name: str, size: int = 0) -> Norm:
        return Norm(self.module(layer, name), size or self.hidden_size, self.eps, self.norm_offset)

    @property
    def final_norm(self) -> Norm:
        return Norm(f"{self.prefix}norm", self.hidden_size, self.eps, self.norm_offset)

    def attention(
        self,
        layer: int,
        rotary: Rotary | None,
        *,
        bias: bool = False,
        qk_norm: bool = False,
        **changes: Any,
    ) -> Attention:
        def linear(name: str, outputs: int, inputs: int = self.hidden_size) -> Projection:
            return Projection(self.module(layer, f"self_attn.{name}_proj"), outputs, inputs, bias)

        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        q, k, v = linear("q", queries), linear("k", keys), linear("v", keys)
        o = linear("o", self.hidden_size, queries)
        for name in ("q_norm", "k_norm") if qk_norm else ():
            changes[name] = self.norm(layer, f"self_attn.{name}", self.head_dim)
        return replace(Attention(q, k, v, o, self.head_dim, self.head_dim**-0.5, rotary), **changes)

    def mlp(self, layer: int, *, bias: bool = False) -> Mlp:
        def linear(name: str, outputs: int, inputs: int) -> Projection:
            return Projection(self.module(layer, f"mlp.{name}_proj"), outputs, inputs, bias)

        shape = self.mlp_size, self.hidden_size
        down = linear("down", *shape[::-1])
        return Mlp(linear("gate", *shape), linear("up", *shape), down, self.activation)

    def layer(self, index: int, attention: Attention, mlp: Mlp, scale: float = 1) -> Layer:
        return Layer(
            Branch(self.norm(index, "input_layernorm"), attention, scale=scale),
            Branch(self.norm(index, "post_attention_layernorm"), mlp, scale=scale),
        )

    def model(self, config: Fields, layer: Callable[[int], Layer], **scales: float) -> ModelSpec:
        longest = config.integer("max_position_embeddings")
        layers = tuple(map(layer, range(self.layers)))
        return ModelSpec(
            self.vocab_size, self.hidden_size, longest, layers, self.final_norm, **scales
        )


def fused(module: str, projections: Iterable[Projection]) -> list[Projection]:
    """The same projections, stored one after another in `module`."""
    parts, before = list(projections), 0
    total = sum(part.outputs for part in parts)
    for index, part in enumerate(parts):
        after = total - before - part.outputs
        parts[index] = replace(part, module=module, rows_before=before, rows_after=after)
        before += part.outputs
    return parts


def layer_count(config: Fields) -> int:
    return config.integer("num_hidden_layers", maximum=_LARGEST)


def sliding_layers(config: Fields, by_default: Callable[[int], bool]) -> list[bool]:
    """Which layers are of the kind that has a window."""
    layers = layer_count(config)
    if "layer_types" not in config:
        return [by_default(layer) for layer in range(layers)]
    types = config.values["layer_types"]
    if not (isinstance(types, list) and len(types) == layers) or any(
        kind not in _LAYER_TYPES for kind in types
    ):
        raise config.error("layer_types", f"{' or '.join(_LAYER_TYPES)} for each layer")
    return [kind == "sliding_attention" for kind in types]


def window_of(config: Fields) -> int:
    """0 for none, which is also what a window as long as the context comes to."""
    window = config.integer("sliding_window", 0, minimum=0)
    return window if window < config.integer("max_position_embeddings", 2**31 - 1) else 0

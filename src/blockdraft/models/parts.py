"""Llama's parts, at the sizes that a config gives. A family says only how it differs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import (
    Activation,
    Attention,
    Branch,
    Experts,
    Layer,
    Mixer,
    Mlp,
    ModelSpec,
    Norm,
    Projection,
    SigmoidRouting,
    Tensor,
)

LARGEST = 4096  # Of the sizes that take memory before any tensor can contradict them.
_SIGMOID = 2  # Among the gating functions of GGUF files.
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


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
    activation: Activation
    prefix: str = field(default="model.", kw_only=True)
    norm_offset: float = field(default=0, kw_only=True)

    @classmethod
    def read(cls, config: Fields, **others: Any) -> Self:
        hidden_size = config.integer("hidden_size")
        heads = config.integer("num_attention_heads", maximum=LARGEST)
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", f"a divisor of the {heads} query heads")
        head_dim = config.integer("head_dim", hidden_size // heads, maximum=LARGEST)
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
        qkv_bias: bool = False,
        qk_norm: bool = False,
        **changes: Any,
    ) -> Attention:
        def linear(name: str, outputs: int, inputs: int = self.hidden_size) -> Projection:
            module = self.module(layer, f"self_attn.{name}_proj")
            return Projection(module, outputs, inputs, bias or (qkv_bias and name != "o"))

        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        q, k, v = linear("q", queries), linear("k", keys), linear("v", keys)
        o = linear("o", self.hidden_size, queries)
        for name in ("q_norm", "k_norm") if qk_norm else ():
            changes[name] = self.norm(layer, f"self_attn.{name}", self.head_dim)
        return replace(Attention(q, k, v, o, self.head_dim, self.head_dim**-0.5, rotary), **changes)

    def mlp(self, layer: int, module: str = "mlp", *, bias: bool = False, experts: int = 0) -> Mlp:
        def linear(name: str, *shape: int) -> Projection:
            own = self.module(layer, f"{module}.{name}_proj")
            return Projection(own, shape[0], shape[1], bias, experts=experts)

        shape = self.mlp_size, self.hidden_size
        down = linear("down", *shape[::-1])
        return Mlp(linear("gate", *shape), linear("up", *shape), down, self.activation)

    def fused_mlp(self, layer: int) -> Mlp:
        mlp = self.mlp(layer)
        gate, up = fused(self.module(layer, "mlp.gate_up_proj"), [mlp.gate, mlp.up])
        return replace(mlp, gate=gate, up=up)

    def experts(
        self,
        layer: int,
        config: Fields,
        count: int,
        *,
        module: str = "mlp.experts",
        router: str = "mlp.gate",
        bias: bool = False,
        renormalise: bool = True,
    ) -> Experts:
        each = replace(self, mlp_size=config.integer("moe_intermediate_size"))
        return Experts(
            Projection(self.module(layer, router), count, self.hidden_size, bias),
            each.mlp(layer, module, bias=bias, experts=count),
            config.integer("num_experts_per_tok", maximum=count),
            renormalise,
        )

    def sigmoid_experts(
        self, layer: int, config: Fields, count: int, module: str, biases: str | None
    ) -> Experts:
        """`biases` is the name of the router's, within `module`."""
        if config.integer("expert_gating_func", _SIGMOID) != _SIGMOID:
            raise Unsupported("this architecture with another expert_gating_func than the sigmoid")
        tensor = Tensor(self.module(layer, f"{module}.{biases}"), (count,)) if biases else None
        return replace(
            self.experts(layer, config, count, module=f"{module}.experts", router=f"{module}.gate"),
            renormalise=config.flag("norm_topk_prob"),
            sigmoid=SigmoidRouting(tensor, config.number("routed_scaling_factor", 1)),
        )

    def layer(self, index: int, mixer: Mixer, mlp: Mlp | Experts, scale: float = 1) -> Layer:
        return Layer(
            Branch(self.norm(index, "input_layernorm"), mixer, scale=scale),
            Branch(self.norm(index, "post_attention_layernorm"), mlp, scale=scale),
        )

    def model(self, config: Fields, layer: Callable[[int], Layer], **scales: Any) -> ModelSpec:
        longest = config.integer("max_position_embeddings")
        layers = tuple(map(layer, range(self.layers)))
        if not any(isinstance(each.mixer.body, Attention) for each in layers):
            raise Unsupported("a model without any attention")
        return ModelSpec(
            self.vocab_size, self.hidden_size, longest, layers, self.final_norm, **scales
        )


def fused(module: str, projections: Iterable[Projection], groups: int = 1) -> list[Projection]:
    """The same projections, stored one after another in each of the `groups` of `module`."""
    parts, before = [replace(part, module=module, groups=groups) for part in projections], 0
    total = sum(part.outputs for part in parts) // groups
    for index, part in enumerate(parts):
        size = part.outputs // groups
        parts[index] = replace(part, rows_before=before, rows_after=total - before - size)
        before += size
    return parts


def layer_count(config: Fields) -> int:
    return config.integer("num_hidden_layers", maximum=LARGEST)


def layer_kinds(config: Fields, kind: str, by_default: Callable[[int], bool]) -> list[bool]:
    """Which layers are of this kind. The others are full attention."""
    layers = layer_count(config)
    if "layer_types" not in config:
        return [by_default(layer) for layer in range(layers)]
    types = config.values["layer_types"]
    if not (isinstance(types, list) and len(types) == layers) or any(
        each not in (kind, "full_attention") for each in types
    ):
        raise config.error("layer_types", f"full_attention or {kind} for each layer")
    return [each == kind for each in types]


def sliding_layers(config: Fields, by_default: Callable[[int], bool]) -> list[bool]:
    return layer_kinds(config, "sliding_attention", by_default)


def window_of(config: Fields) -> int:
    """0 for none, which is also what a window as long as the context comes to."""
    window = config.integer("sliding_window", 0, minimum=0)
    return window if window < config.integer("max_position_embeddings", 2**31 - 1) else 0

"""The shape of a stack of decoder layers, which is all that targets and drafters share."""

from dataclasses import dataclass

from blockdraft.formats.fields import Fields
from blockdraft.formats.safetensors import Shapes
from blockdraft.models.rotary import Rotary

_LAYER_TYPES = ("full_attention", "sliding_attention")
_LARGEST = 4096  # Of the sizes that take memory before any tensor can contradict them.


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # Per layer: how far attention reaches, or 0 for all the way.
    eps: float
    rotary: Rotary
    qk_norm: bool
    attention_bias: bool
    mlp_bias: bool

    @classmethod
    def read(cls, config: Fields, default_rotary_base: float | None = None) -> "DecoderConfig":
        qwen = config.choice("model_type", ("llama", "qwen3")) == "qwen3"
        config.choice("hidden_act", ("silu",), "silu")
        hidden_size, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
        kv_heads = config.integer("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.error("num_key_value_heads", "a divisor of num_attention_heads")
        head_dim = config.integer(
            "head_dim", 128 if qwen else hidden_size // heads, maximum=_LARGEST
        )
        if head_dim % 2:
            raise config.error("head_dim", "even")
        layers = config.integer("num_hidden_layers", maximum=_LARGEST)
        return cls(
            vocab_size=config.integer("vocab_size"),
            hidden_size=hidden_size,
            mlp_size=config.integer("intermediate_size"),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            windows=_windows(config, layers) if qwen else (0,) * layers,
            eps=config.number("rms_norm_eps", 1e-6),
            rotary=Rotary.read(config, head_dim, default_rotary_base),
            qk_norm=qwen,
            attention_bias=config.flag("attention_bias"),
            mlp_bias=not qwen and config.flag("mlp_bias"),
        )

    @property
    def layers(self) -> int:
        return len(self.windows)

    def shapes(self, prefix: str) -> Shapes:
        """The tensors of the layers and the final norm."""
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        weights: Shapes = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
        if self.qk_norm:
            weights |= {"self_attn.q_norm": (self.head_dim,), "self_attn.k_norm": (self.head_dim,)}
        shapes: Shapes = {f"{prefix}norm.weight": (hidden,)}
        for layer in range(self.layers):
            for name, shape in weights.items():
                shapes[f"{prefix}layers.{layer}.{name}.weight"] = shape
                biased = self.mlp_bias if name.startswith("mlp") else self.attention_bias
                if biased and name.endswith("_proj"):
                    shapes[f"{prefix}layers.{layer}.{name}.bias"] = shape[:1]
        return shapes


def _windows(config: Fields, layers: int) -> tuple[int, ...]:
    window = config.integer("sliding_window", 0, minimum=0) * config.flag("use_sliding_window")
    if "layer_types" not in config:
        first = config.integer("max_window_layers", 28, minimum=0)
        return tuple(window * (layer >= first) for layer in range(layers))
    types = config.values["layer_types"]
    if not (isinstance(types, list) and len(types) == layers) or any(
        kind not in _LAYER_TYPES for kind in types
    ):
        raise config.error("layer_types", f"{' or '.join(_LAYER_TYPES)} for each layer")
    return tuple(window * (kind == "sliding_attention") for kind in types)

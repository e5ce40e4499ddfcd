"""A drafter's stack of layers. They are Qwen3's whatever the target is, or else Gemma 4's."""

from dataclasses import dataclass, replace

from blockdraft.formats.fields import Fields
from blockdraft.formats.weights import Shapes
from blockdraft.models.families import qwen
from blockdraft.models.parts import Parts
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Branch, Layer, Tensor, shapes_in


@dataclass(frozen=True)
class DecoderConfig(Parts):
    windows: tuple[int, ...]  # Per layer: how far attention reaches, or 0 for all the way.
    rotary: Rotary
    attention_bias: bool
    is_gemma: bool
    keys_are_values: bool

    @classmethod
    def of(cls, config: Fields) -> "DecoderConfig":
        if is_gemma := config.values.get("architectures") == ["Gemma4DSparkModel"]:
            config = _as_full_attention(config)
        else:
            config.choice("model_type", ("llama", "qwen3"))
        config.choice("hidden_act", (usual := "gelu_pytorch_tanh" if is_gemma else "silu",), usual)
        parts = Parts.read(config.overlaid({"head_dim": config.values.get("head_dim", 128)}))
        return cls(
            **vars(replace(parts, prefix="")),
            windows=qwen.windows(config),
            rotary=Rotary.read(config, parts.head_dim, default_base=None),
            attention_bias=config.flag("attention_bias"),
            is_gemma=is_gemma,
            keys_are_values=is_gemma and config.flag("attention_k_eq_v"),
        )

    def layer_spec(self, index: int, window: int) -> Layer:
        bias, mlp = self.attention_bias, self.mlp(index)
        attention = self.attention(index, self.rotary, bias=bias, qk_norm=True, window=window)
        if not self.is_gemma:
            return self.layer(index, attention, mlp)
        values = attention.k if self.keys_are_values else attention.v
        attention = replace(attention, v=values, norms_values=True, scale=1)
        places = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norms = [self.norm(index, f"{place}_layernorm") for place in places]
        return Layer(
            Branch(norms[0], attention, norms[1]),
            Branch(norms[2], mlp, norms[3]),
            scale=Tensor(self.module(index, "layer_scalar"), (1,)),
        )

    def shapes(self) -> Shapes:
        """The tensors of the layers and the final norm."""
        shapes = self.final_norm.shapes()
        for index, window in enumerate(self.windows):
            shapes |= shapes_in(self.layer_spec(index, window))
        return shapes


def _as_full_attention(config: Fields) -> Fields:
    """DeepSpec copies Gemma 4's config, and gives every layer the settings of its global ones."""
    shared = config.flag("attention_k_eq_v")
    return config.overlaid(
        {
            "hidden_act": config.values.get("hidden_activation", "gelu_pytorch_tanh"),
            "head_dim": config.integer("global_head_dim"),
            "num_key_value_heads": config.integer(f"num_{'global_' * shared}key_value_heads"),
            "rope_scaling": config.nested("rope_parameters").section("full_attention"),
        }
    )

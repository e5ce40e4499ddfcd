"""A drafter's stack of layers, which are Qwen3's whatever the target is."""

from dataclasses import dataclass, replace

from blockdraft.formats.fields import Fields
from blockdraft.formats.weights import Shapes
from blockdraft.models.families import qwen
from blockdraft.models.parts import Parts
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, shapes_in


@dataclass(frozen=True)
class DecoderConfig(Parts):
    windows: tuple[int, ...]  # Per layer: how far attention reaches, or 0 for all the way.
    rotary: Rotary
    attention_bias: bool

    @classmethod
    def of(cls, config: Fields) -> "DecoderConfig":
        config.choice("model_type", ("llama", "qwen3"))
        config.choice("hidden_act", ("silu",), "silu")
        parts = Parts.read(config.overlaid({"head_dim": config.values.get("head_dim", 128)}))
        return cls(
            **vars(replace(parts, prefix="")),
            windows=qwen.windows(config),
            rotary=Rotary.read(config, parts.head_dim, default_base=None),
            attention_bias=config.flag("attention_bias"),
        )

    def layer_spec(self, index: int, window: int) -> Layer:
        bias = self.attention_bias
        attention = self.attention(index, self.rotary, bias=bias, qk_norm=True, window=window)
        return self.layer(index, attention, self.mlp(index))

    def shapes(self) -> Shapes:
        """The tensors of the layers and the final norm."""
        shapes = self.final_norm.shapes()
        for index, window in enumerate(self.windows):
            shapes |= shapes_in(self.layer_spec(index, window))
        return shapes

"""SmolLM3: Llama, with every fourth layer unrotated."""

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import Parts, sliding_layers, window_of
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    parts = Parts.read(config)
    rotary = Rotary.read(config, parts.head_dim)
    interval = config.integer("no_rope_layer_interval", 4)
    # Despite its name, the list holds 0 where there is no rotation.
    rotated = config.integers(
        "no_rope_layers", tuple((i + 1) % interval for i in range(parts.layers))
    )
    if len(rotated) < parts.layers:
        raise config.error("no_rope_layers", "0 or 1 for each layer")
    sliding = sliding_layers(config, lambda i: config.flag("use_sliding_window") and not rotated[i])

    def layer(i: int) -> Layer:
        attention = parts.attention(
            i,
            rotary if rotated[i] else None,
            bias=config.flag("attention_bias"),
            window=window_of(config) * sliding[i],
        )
        return parts.layer(i, attention, parts.mlp(i, bias=config.flag("mlp_bias")))

    return parts.model(config, layer)


_DEFAULTS = sizes(vocabulary=128256, width=2048, mlp=11008, layers=36, heads=16, context=32768)
_DEFAULTS |= {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True}
_GGUF = Gguf("smollm3", interleaved=True, keys={"no_rope_layers": "attention.rope_pattern"})
SMOLLM3 = Family("smollm3", describe, _DEFAULTS, _GGUF)

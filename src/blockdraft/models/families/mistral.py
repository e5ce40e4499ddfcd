"""Mistral and Ministral: Llama with a window. Ministral 3's queries grow with their position."""

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import Parts, sliding_layers, window_of
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    parts, sliding = Parts.read(config), sliding_layers(config, lambda i: True)
    third = config.values["model_type"] == "ministral3"
    if third and "rope_parameters" not in config:
        config = config.overlaid({"rope_parameters": _YARN})
    rotary = Rotary.read(config, parts.head_dim, growing_queries=third)

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, window=window_of(config) * (third or sliding[i]))
        return parts.layer(i, attention, parts.mlp(i))

    return parts.model(config, layer)


_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1,
    "llama_4_scaling_beta": 0.1,
}
_FIRST = sizes(vocabulary=32000, width=4096, mlp=14336, layers=32, heads=32, context=131072)
_FIRST |= {"num_key_value_heads": 8, "sliding_window": 4096}
_THIRD = sizes(vocabulary=131072, width=4096, mlp=14336, layers=34, heads=32, context=262144)
_THIRD |= {"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5}
_KEYS = {"llama_4_scaling_beta": "attention.temperature_scale"}
MISTRAL = Family("mistral", describe, _FIRST)
MINISTRAL = Family("ministral", describe, _FIRST)
MINISTRAL3 = Family("ministral3", describe, _THIRD, Gguf("mistral3", interleaved=True, keys=_KEYS))

"""Mistral and Ministral: Llama with a window. Ministral 3's queries grow with their position."""

from typing import Any

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf
from blockdraft.models.parts import Parts, sliding_layers, window_of
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    parts, sliding = Parts.read(config), sliding_layers(config, lambda i: True)
    third = config.values["model_type"] == "ministral3"
    rotary = Rotary.read(config, parts.head_dim, growing_queries=third)

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, window=window_of(config) * (third or sliding[i]))
        return parts.layer(i, attention, parts.mlp(i))

    return parts.model(config, layer)


def _from_gguf(settings: Fields) -> dict[str, Any]:
    return {"llama_4_scaling_beta": settings.values.get("attention.temperature_scale")}


_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
MISTRAL = Family("mistral", describe, _DEFAULTS)
MINISTRAL = Family("ministral", describe, _DEFAULTS)
MINISTRAL3 = Family(
    "ministral3",
    describe,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16384,
            "attention_factor": 1,
            "llama_4_scaling_beta": 0.1,
        },
    },
    gguf=Gguf("mistral3", interleaved=True, config=_from_gguf),
)

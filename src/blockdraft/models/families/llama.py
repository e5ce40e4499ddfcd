"""Llama 2 and 3, SmolLM2, and the many models in their shape."""

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import Parts
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    parts = Parts.read(config)
    rotary = Rotary.read(config, parts.head_dim)

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, bias=config.flag("attention_bias"))
        return parts.layer(i, attention, parts.mlp(i, bias=config.flag("mlp_bias")))

    return parts.model(config, layer)


_DEFAULTS = sizes(vocabulary=32000, width=4096, mlp=11008, layers=32, heads=32, context=2048)
LLAMA = Family("llama", describe, _DEFAULTS, Gguf("llama", interleaved=True))

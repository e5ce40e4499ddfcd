"""Qwen2 has biases on queries, keys and values. Qwen3 normalises queries and keys instead."""

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import Parts, sliding_layers, window_of
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def windows(config: Fields) -> tuple[int, ...]:
    first = config.integer("max_window_layers", 28, minimum=0)
    window = window_of(config.with_defaults({"sliding_window": 4096}))
    window *= config.flag("use_sliding_window")
    return tuple(window * sliding for sliding in sliding_layers(config, lambda i: i >= first))


def describe_qwen2(config: Fields) -> ModelSpec:
    parts = Parts.read(config)
    rotary, reach = Rotary.read(config, parts.head_dim), windows(config)

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, qkv_bias=True, window=reach[i])
        return parts.layer(i, attention, parts.mlp(i))

    return parts.model(config, layer)


def describe_qwen3(config: Fields) -> ModelSpec:
    parts, bias = Parts.read(config), config.flag("attention_bias")
    rotary, reach = Rotary.read(config, parts.head_dim), windows(config)

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, bias=bias, qk_norm=True, window=reach[i])
        return parts.layer(i, attention, parts.mlp(i))

    return parts.model(config, layer)


_DEFAULTS = sizes(vocabulary=151936, width=4096, mlp=22016, layers=32, heads=32, context=32768)
_DEFAULTS |= {"num_key_value_heads": 32}
QWEN2 = Family("qwen2", describe_qwen2, _DEFAULTS, Gguf("qwen2"))
QWEN3 = Family("qwen3", describe_qwen3, _DEFAULTS | {"head_dim": 128}, Gguf("qwen3"))

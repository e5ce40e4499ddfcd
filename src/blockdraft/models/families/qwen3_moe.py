"""Qwen3-MoE: Qwen3, with experts in place of most MLPs."""

from blockdraft.formats.fields import Fields
from blockdraft.models.family import EXPERT_KEYS, Family, Gguf, sizes
from blockdraft.models.parts import (
    Parts,
    window_of,
)
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import (
    Layer,
    ModelSpec,
)


def describe(config: Fields) -> ModelSpec:
    parts, bias = Parts.read(config), config.flag("attention_bias")
    rotary = Rotary.read(config, parts.head_dim)
    window = window_of(config) * config.flag("use_sliding_window")
    count = config.integer("num_local_experts", config.values.get("num_experts"), minimum=0)
    dense, step = config.integers("mlp_only_layers", ()), config.integer("decoder_sparse_step", 1)

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, bias=bias, qk_norm=True, window=window)
        if i in dense or not count or (i + 1) % step:
            return parts.layer(i, attention, parts.mlp(i))
        experts = parts.experts(i, config, count, renormalise=config.flag("norm_topk_prob"))
        return parts.layer(i, attention, experts)

    return parts.model(config, layer)


_DEFAULTS = sizes(vocabulary=151936, width=2048, mlp=6144, layers=24, heads=32, context=32768)
_DEFAULTS |= {"num_key_value_heads": 4, "sliding_window": 4096}
_DEFAULTS |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_GGUF = Gguf("qwen3moe", keys=EXPERT_KEYS, implied=lambda config: {"norm_topk_prob": True})
QWEN3_MOE = Family("qwen3_moe", describe, _DEFAULTS, _GGUF)

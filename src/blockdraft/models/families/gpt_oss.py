"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.family import EXPERT_KEYS, Family, Gguf, sizes
from blockdraft.models.parts import (
    Parts,
    sliding_layers,
    window_of,
)
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import (
    Layer,
    ModelSpec,
    Tensor,
)


def describe(config: Fields) -> ModelSpec:
    for key, usual in (("swiglu_alpha", 1.702), ("swiglu_limit", 7)):
        if config.number(key, usual) != usual:
            raise Unsupported(f"gpt-oss with another {key}")
    config = config.overlaid({"moe_intermediate_size": config.integer("intermediate_size")})
    parts = replace(Parts.read(config), activation="clipped_silu")
    scaling = config.section("rope_parameters") or _YARN
    rotary = Rotary.read(config.overlaid({"rope_parameters": scaling}), parts.head_dim)
    sliding = sliding_layers(config, lambda i: i % 2 == 0)
    count = config.integer("num_experts", config.values.get("num_local_experts"))

    def layer(i: int) -> Layer:
        attention = parts.attention(
            i,
            rotary,
            bias=config.flag("attention_bias", True),
            window=window_of(config) * sliding[i],
            sinks=Tensor(parts.module(i, "self_attn.sinks"), (parts.heads,)),
        )
        return parts.layer(
            i, attention, parts.experts(i, config, count, router="mlp.router", bias=True)
        )

    return parts.model(config, layer)


_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_DEFAULTS = sizes(vocabulary=201088, width=2880, mlp=2880, layers=36, heads=64, context=131072)
_DEFAULTS |= {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "rope_theta": 150000}
_DEFAULTS |= {"num_local_experts": 128, "num_experts_per_tok": 4, "rms_norm_eps": 1e-5}
_GGUF = Gguf(
    "gpt-oss",
    keys=EXPERT_KEYS,
    implied=lambda config: {"truncate": config.flag("truncate")},
    names={"ffn_norm": "post_attention_norm"},
)
GPT_OSS = Family("gpt_oss", describe, _DEFAULTS, _GGUF)

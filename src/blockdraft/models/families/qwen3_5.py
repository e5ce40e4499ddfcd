"""Qwen3.5 and its successors: three gated delta nets to each layer of gated attention."""

from dataclasses import replace
from typing import Any

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.family import AXES_KEYS, EXPERT_KEYS, Family, Gguf, sizes
from blockdraft.models.parts import (
    LARGEST,
    Parts,
    layer_count,
    layer_kinds,
)
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import (
    Attention,
    DeltaNet,
    Experts,
    Layer,
    ModelSpec,
    Norm,
    Projection,
    Tensor,
)


def describe(config: Fields) -> ModelSpec:
    if sparse := config.values["model_type"] != "qwen3_5_text":
        shared_size = config.integer("shared_expert_intermediate_size")
        config = config.overlaid({"intermediate_size": shared_size})
    parts = Parts.read(config, norm_offset=1)
    rotary = Rotary.read(config, parts.head_dim, partial=True)
    interval = config.integer("full_attention_interval", 4)
    recurrent = layer_kinds(config, "linear_attention", lambda i: (i + 1) % interval > 0)
    if parts.activation != "silu":
        raise Unsupported("a delta net with another hidden_act than silu")

    def layer(i: int) -> Layer:
        mixer = (
            _delta_net(config, parts, i) if recurrent[i] else _attention(config, parts, i, rotary)
        )
        return parts.layer(i, mixer, _experts(config, parts, i) if sparse else parts.mlp(i))

    return parts.model(config, layer)


def _attention(config: Fields, parts: Parts, i: int, rotary: Rotary) -> Attention:
    attention = parts.attention(i, rotary, bias=config.flag("attention_bias"), qk_norm=True)
    each_head = replace(attention.q, groups=parts.heads)  # Has its query, and then its gate.
    q = replace(each_head, rows_after=parts.head_dim)
    return replace(attention, q=q, gate=replace(each_head, rows_before=parts.head_dim))


def _delta_net(config: Fields, parts: Parts, i: int) -> DeltaNet:
    key_heads, heads, key_dim, value_dim = (
        config.integer(f"linear_{x}", maximum=LARGEST)
        for x in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    )
    if heads % key_heads:
        raise config.error("linear_num_key_heads", f"a divisor of the {heads} value heads")
    module, values = parts.module(i, "linear_attn"), heads * value_dim
    channels = 2 * key_heads * key_dim + values
    outputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
    qkv, z, b, a = (
        Projection(f"{module}.in_proj_{x}", n, parts.hidden_size) for x, n in outputs.items()
    )
    return DeltaNet(
        *(qkv, z, b, a, Projection(f"{module}.out_proj", parts.hidden_size, values)),
        Tensor(f"{module}.conv1d.weight", (channels, 1, config.integer("linear_conv_kernel_dim"))),
        Tensor(f"{module}.A_log", (heads,)),
        Tensor(f"{module}.dt_bias", (heads,)),
        Norm(f"{module}.norm", value_dim, parts.eps),
        key_heads,
        tiled=config.flag("tiled_value_heads"),
    )


def _experts(config: Fields, parts: Parts, i: int) -> Experts:
    return replace(
        parts.experts(i, config, config.integer("num_experts")),
        shared=parts.mlp(i, "mlp.shared_expert"),
        shared_gate=Projection(parts.module(i, "mlp.shared_expert_gate"), 1, parts.hidden_size),
    )


def _implied(config: Fields) -> dict[str, Any]:
    layers = layer_count(config) - config.integer("prediction_layers", 0, minimum=0)
    kinds = config.values.get("recurrent_layers")
    types = (
        [("full_attention", "linear_attention")[bool(x)] for x in kinds]
        if isinstance(kinds, list)
        else []
    )
    return {
        "num_hidden_layers": layers,
        "layer_types": types[:layers] or None,
        "linear_value_head_dim": config.integer("values")
        // config.integer("linear_num_value_heads"),
        # The converter reorders the heads. Undoing that would cut through blocks of weights.
        "tiled_value_heads": True,
    }


_KEYS = {
    **EXPERT_KEYS,
    **AXES_KEYS,
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "values": "ssm.inner_size",
    "full_attention_interval": "full_attention_interval",
    "recurrent_layers": "attention.recurrent_layers",
    "prediction_layers": "nextn_predict_layers",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
}
_DENSE = sizes(vocabulary=248320, width=4096, mlp=12288, layers=32, heads=16, context=32768)
_DENSE |= {"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
_DENSE |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_DENSE |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_SPARSE = _DENSE | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
_SPARSE |= {"num_experts": 256, "num_experts_per_tok": 8}
_SPARSE |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
GGUF = Gguf("qwen35", keys=_KEYS, implied=_implied, names={"ffn_norm": "post_attention_norm"})
QWEN3_5 = Family("qwen3_5_text", describe, _DENSE, GGUF)
QWEN3_5_MOE = Family("qwen3_5_moe_text", describe, _SPARSE, replace(GGUF, architecture="qwen35moe"))

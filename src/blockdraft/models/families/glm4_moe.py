"""GLM-4.5 to 4.7: after a few dense layers, experts with a sigmoid router, and a shared one."""

from dataclasses import replace
from typing import Any

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.family import SIGMOID_EXPERT_KEYS, Family, Gguf, sizes
from blockdraft.models.parts import Parts, layer_count
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Experts, Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    if config.integer("topk_group", 1) < config.integer("n_group", 1):
        raise Unsupported("a router that first chooses among n_group groups")
    parts, dense = Parts.read(config), config.integer("first_k_dense_replace", 0, minimum=0)
    rotary = Rotary.read(config, parts.head_dim, partial=True)
    bias, qk_norm = config.flag("attention_bias"), config.flag("use_qk_norm")

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, qkv_bias=bias, qk_norm=qk_norm)
        return parts.layer(i, attention, parts.mlp(i) if i < dense else _experts(config, parts, i))

    return parts.model(config, layer)


def _experts(config: Fields, parts: Parts, i: int) -> Experts:
    count = config.integer("n_routed_experts")
    experts = parts.sigmoid_experts(i, config, count, "mlp", "gate.e_score_correction_bias")
    shared_size = experts.experts.up.outputs * config.integer("n_shared_experts")
    shared = replace(parts, mlp_size=shared_size).mlp(i, "mlp.shared_experts")
    return replace(experts, shared=shared)


def _implied(config: Fields) -> dict[str, Any]:
    predicting = config.integer("num_nextn_predict_layers", 0, minimum=0)
    return {"num_hidden_layers": layer_count(config) - predicting}


_DEFAULTS = sizes(vocabulary=151552, width=4096, mlp=10944, layers=46, heads=96, context=131072)
_DEFAULTS |= {"num_key_value_heads": 8, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
_DEFAULTS |= {"n_shared_experts": 1, "first_k_dense_replace": 1, "norm_topk_prob": True}
_DEFAULTS |= {"num_nextn_predict_layers": 1}
_KEYS = SIGMOID_EXPERT_KEYS | {
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "num_nextn_predict_layers": "nextn_predict_layers",
}
_GGUF = Gguf(
    "glm4moe",
    keys=_KEYS,
    flags={"use_qk_norm": "blk.0.attn_q_norm.weight"},
    implied=_implied,
    names={"ffn_norm": "post_attention_norm"},
)
GLM4_MOE = Family("glm4_moe", describe, _DEFAULTS, _GGUF)

"""LFM2: most layers mix tokens by a short, gated convolution. LFM2-MoE adds experts."""

from dataclasses import replace
from typing import Any

from blockdraft.formats.fields import Fields
from blockdraft.models.family import SIGMOID_EXPERT_KEYS, Family, Gguf, sizes
from blockdraft.models.parts import (
    Parts,
    layer_kinds,
)
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import (
    Branch,
    Experts,
    Layer,
    Mlp,
    ModelSpec,
    Norm,
    Projection,
    ShortConvolution,
    Tensor,
)


def describe(config: Fields) -> ModelSpec:
    sparse = config.values["model_type"] == "lfm2_moe"
    own: dict[str, Any] = {"rms_norm_eps": config.number("norm_eps", 1e-5), "hidden_act": "silu"}
    own["intermediate_size"] = None if sparse else _mlp_size(config)
    parts = Parts.read(config.overlaid(own))
    dense = config.integer("num_dense_layers", 0, minimum=0) if sparse else parts.layers
    rotary, width = Rotary.read(config, parts.head_dim), parts.hidden_size
    attending = config.integers("full_attn_idxs", tuple(range(parts.layers)))
    convolving = layer_kinds(config, "conv", lambda i: i not in attending)

    def convolution(module: str) -> ShortConvolution:
        bias = config.flag("conv_bias")
        return ShortConvolution(
            Projection(f"{module}.in_proj", 3 * width, width, bias),
            Projection(f"{module}.out_proj", width, width, bias),
            Tensor(f"{module}.conv.weight", (width, 1, config.integer("conv_L_cache", 3))),
            Tensor(f"{module}.conv.bias", (width,)) if bias else None,
        )

    def layer(i: int) -> Layer:
        q_norm, k_norm = (parts.norm(i, f"self_attn.{x}_layernorm", parts.head_dim) for x in "qk")
        attention = parts.attention(i, rotary, q_norm=q_norm, k_norm=k_norm)
        o = replace(attention.o, module=parts.module(i, "self_attn.out_proj"))
        mixer = convolution(parts.module(i, "conv")) if convolving[i] else replace(attention, o=o)
        feed_forward = _mlp(parts, i) if i < dense else _experts(config, parts, i)
        return Layer(
            Branch(parts.norm(i, "operator_norm"), mixer),
            Branch(parts.norm(i, "ffn_norm"), feed_forward),
        )

    return replace(parts.model(config, layer), norm=Norm("model.embedding_norm", width, parts.eps))


def _mlp(parts: Parts, i: int) -> Mlp:
    mlp = parts.mlp(i)
    gate, down, up = (
        replace(part, module=parts.module(i, f"feed_forward.w{number}"))
        for number, part in enumerate((mlp.gate, mlp.down, mlp.up), 1)
    )
    return replace(mlp, gate=gate, up=up, down=down)


def _experts(config: Fields, parts: Parts, i: int) -> Experts:
    biases = "expert_bias" if config.flag("use_expert_bias", True) else None
    return parts.sigmoid_experts(i, config, config.integer("num_experts"), "feed_forward", biases)


def _mlp_size(config: Fields) -> int:
    size = config.integer("block_ff_dim", config.values.get("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return size
    if "block_ffn_dim_multiplier" not in config:
        return 2 * size // 3
    size = int(min(config.number("block_ffn_dim_multiplier") * (2 * size // 3), 2**31))
    return size + -size % config.integer("block_multiple_of", 256)


def _implied(config: Fields) -> dict[str, Any]:
    """A convolution is written as a layer with no key-value heads."""
    heads = config.integers("num_key_value_heads")
    return {
        "num_key_value_heads": max(heads, default=0),
        "full_attn_idxs": [i for i, x in enumerate(heads) if x] if len(heads) > 1 else None,
        "norm_eps": config.number("rms_norm_eps"),
        "block_auto_adjust_ff_dim": False,
        "norm_topk_prob": True,
    }


_DEFAULTS = sizes(vocabulary=65536, width=2560, mlp=12288, layers=32, heads=32, context=128000)
_DEFAULTS |= {"num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": True}
_DEFAULTS |= {"block_ffn_dim_multiplier": 1}
_SPARSE = _DEFAULTS | {"hidden_size": 2048, "intermediate_size": 7168, "num_dense_layers": 2}
_SPARSE |= {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792}
_SPARSE |= {"norm_topk_prob": True}
_KEYS = {"conv_L_cache": "shortconv.l_cache"}
_SPARSE_KEYS = _KEYS | SIGMOID_EXPERT_KEYS | {"num_dense_layers": "leading_dense_block_count"}
_GGUF = Gguf("lfm2", keys=_KEYS, implied=_implied, names={"output_norm": "token_embd_norm"})
LFM2 = Family("lfm2", describe, _DEFAULTS, _GGUF)
LFM2_MOE = Family(
    "lfm2_moe", describe, _SPARSE, replace(_GGUF, architecture="lfm2moe", keys=_SPARSE_KEYS)
)

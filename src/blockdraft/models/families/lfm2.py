"""LFM2: most layers mix tokens by a short, gated convolution."""

from dataclasses import replace
from typing import Any

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import (
    Parts,
    layer_kinds,
)
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import (
    Branch,
    Layer,
    Mlp,
    ModelSpec,
    Norm,
    Projection,
    ShortConvolution,
    Tensor,
)


def describe(config: Fields) -> ModelSpec:
    own = {"intermediate_size": _mlp_size(config), "rms_norm_eps": config.number("norm_eps", 1e-5)}
    parts = Parts.read(config.overlaid(own))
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
        attention, mlp = parts.attention(i, rotary, q_norm=q_norm, k_norm=k_norm), parts.mlp(i)
        o = replace(attention.o, module=parts.module(i, "self_attn.out_proj"))
        mixer = convolution(parts.module(i, "conv")) if convolving[i] else replace(attention, o=o)
        gate, down, up = (
            replace(part, module=parts.module(i, f"feed_forward.w{number}"))
            for number, part in enumerate((mlp.gate, mlp.down, mlp.up), 1)
        )
        return Layer(
            Branch(parts.norm(i, "operator_norm"), mixer),
            Branch(parts.norm(i, "ffn_norm"), Mlp(gate, up, down, "silu")),
        )

    return replace(parts.model(config, layer), norm=Norm("model.embedding_norm", width, parts.eps))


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
    }


_DEFAULTS = sizes(vocabulary=65536, width=2560, mlp=12288, layers=32, heads=32, context=128000)
_DEFAULTS |= {"num_key_value_heads": 8, "rope_theta": 1e6, "tie_word_embeddings": True}
_DEFAULTS |= {"block_ffn_dim_multiplier": 1}
_GGUF = Gguf(
    "lfm2",
    keys={"conv_L_cache": "shortconv.l_cache"},
    implied=_implied,
    names={"output_norm": "token_embd_norm"},
)
LFM2 = Family("lfm2", describe, _DEFAULTS, _GGUF)

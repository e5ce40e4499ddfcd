"""Muse Glimmer: Gemma's four norms, gated attention, and positions only in its windows.

The norms of its embedding, queries and keys have no weights.
"""

from dataclasses import replace
from typing import Any

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import Parts, sliding_layers, window_of
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Branch, Layer, ModelSpec, Norm


def describe(config: Fields) -> ModelSpec:
    activation = config.values.get("hidden_activation", "silu")
    parts = Parts.read(config.overlaid({"hidden_act": activation}), norm_offset=1)
    after = replace(parts, eps=config.number("post_norm_eps", 1e-8))
    rotary = Rotary.read(config, parts.head_dim)
    usual = [(parts.layers - 1 - i) % 4 > 0 for i in range(parts.layers)]
    sliding = sliding_layers(config, usual.__getitem__)
    rotated = config.values.get("layer_rope_theta", usual)
    if not isinstance(rotated, list) or len(rotated) != parts.layers:
        raise config.error("layer_rope_theta", "a number for each layer")

    def layer(i: int) -> Layer:
        attention = parts.attention(
            i,
            rotary if rotated[i] else None,
            bias=config.flag("attention_bias"),
            qk_norm=True,
            window=window_of(config) * sliding[i],
        )
        gate = replace(attention.q, module=parts.module(i, "self_attn.gate_proj"), bias=False)
        attention = replace(attention, gate=gate)
        if not config.flag("qk_weights"):  # llama.cpp's converter makes some, of the factor.
            plain = Norm.weightless(parts.head_dim, parts.eps)
            scale = attention.scale * config.number("qk_scale_factor")
            attention = replace(attention, q_norm=plain, k_norm=plain, scale=scale)
        before, pre = (parts.norm(i, f"{x}_layernorm") for x in ("input", "pre_feedforward"))
        mixed, fed = (after.norm(i, f"post_{x}_layernorm") for x in ("attention", "feedforward"))
        first = None if i else Norm.weightless(parts.hidden_size, parts.eps)
        return Layer(Branch(before, attention, mixed), Branch(pre, parts.mlp(i), fed), norm=first)

    scale, cap = config.number("output_multiplier"), config.number("final_logit_softcapping")
    spec = parts.model(config, layer, logit_scale=scale, logit_cap=cap)
    return replace(spec, norm=replace(spec.norm, offset=0))


def _implied(config: Fields) -> dict[str, Any]:
    sliding = sliding_layers(config, lambda i: (i + 1) % 4 > 0)
    return {"qk_weights": True, "layer_rope_theta": sliding}


_DEFAULTS = sizes(vocabulary=202048, width=6656, mlp=19968, layers=52, heads=32, context=131072)
_DEFAULTS |= {"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5}
_DEFAULTS |= {"sliding_window": 2048, "qk_scale_factor": 3.87}
_DEFAULTS |= {"output_multiplier": 0.19611613513818404, "final_logit_softcapping": 20}
_KEYS = {"output_multiplier": "logit_scale", "final_logit_softcapping": "final_logit_softcapping"}
_GGUF = Gguf("muse-glimmer", interleaved=True, keys=_KEYS, implied=_implied)
MUSE_GLIMMER = Family("muse_glimmer_text", describe, _DEFAULTS, _GGUF)

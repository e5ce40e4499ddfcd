"""Phi-3 and Phi-4: Llama with fused projections, which may rotate only part of each head."""

from dataclasses import replace

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import Parts, fused, window_of
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    parts = Parts.read(config)
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # Its older names.
        rope = rope | {"rope_type": "longrope"}
    rotary = Rotary.read(config.overlaid({"rope_scaling": rope}), parts.head_dim, partial=True)

    def layer(i: int) -> Layer:
        attention = parts.attention(i, rotary, window=window_of(config))
        qkv = [attention.q, attention.k, attention.v]
        q, k, v = fused(parts.module(i, "self_attn.qkv_proj"), qkv)
        return parts.layer(i, replace(attention, q=q, k=k, v=v), parts.fused_mlp(i))

    return parts.model(config, layer)


_DEFAULTS = sizes(vocabulary=32064, width=3072, mlp=8192, layers=32, heads=32, context=4096)
_DEFAULTS |= {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}
PHI3 = Family("phi3", describe, _DEFAULTS, Gguf("phi3"))

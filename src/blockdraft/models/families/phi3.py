"""Phi-3 and Phi-4: Llama with fused projections, which may rotate only part of each head."""

from dataclasses import replace

from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf
from blockdraft.models.parts import Parts, fused, window_of
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    parts = Parts.read(config)
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    if rope.get("rope_type", rope.get("type")) in (
        "su",
        "yarn",
        "longrope",
    ):  # All one kind.
        original = config.integer("original_max_position_embeddings")
        rope = rope | {"rope_type": "longrope", "original_max_position_embeddings": original}
    rotary = Rotary.read(config.overlaid({"rope_scaling": rope}), parts.head_dim, partial=True)

    def layer(i: int) -> Layer:
        attention, mlp = parts.attention(i, rotary, window=window_of(config)), parts.mlp(i)
        qkv = [attention.q, attention.k, attention.v]
        q, k, v = fused(parts.module(i, "self_attn.qkv_proj"), qkv)
        gate, up = fused(parts.module(i, "mlp.gate_up_proj"), [mlp.gate, mlp.up])
        return parts.layer(i, replace(attention, q=q, k=k, v=v), replace(mlp, gate=gate, up=up))

    return parts.model(config, layer)


PHI3 = Family(
    "phi3",
    describe,
    defaults={
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    gguf=Gguf("phi3"),
)

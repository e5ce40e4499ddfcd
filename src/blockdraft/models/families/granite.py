"""Granite: Llama with four multipliers. Granite 4 names its MLP differently, and fuses it."""

from dataclasses import replace
from typing import Any

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf
from blockdraft.models.parts import Parts, fused
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    hybrid = config.values["model_type"] == "granitemoehybrid"
    if hybrid:
        _require_attention_only(config)
        config = config.overlaid({"intermediate_size": config.integer("shared_intermediate_size")})
    parts = Parts.read(config)
    rotated = not hybrid or config.values.get("position_embedding_type") == "rope"
    rotary = Rotary.read(config, parts.head_dim) if rotated else None

    def layer(i: int) -> Layer:
        scale = config.number("attention_multiplier", 1)
        attention = parts.attention(i, rotary, bias=config.flag("attention_bias"), scale=scale)
        mlp = parts.mlp(i, bias=not hybrid and config.flag("mlp_bias"))
        if hybrid:
            gate, up = fused(parts.module(i, "shared_mlp.input_linear"), [mlp.gate, mlp.up])
            down = replace(mlp.down, module=parts.module(i, "shared_mlp.output_linear"))
            mlp = replace(mlp, gate=gate, up=up, down=down)
        return parts.layer(i, attention, mlp, config.number("residual_multiplier", 1))

    return parts.model(
        config,
        layer,
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def _require_attention_only(config: Fields) -> None:
    if config.values.get("num_local_experts"):
        raise Unsupported("Granite with num_local_experts")
    types = config.values.get("layer_types", config.values.get("layers_block_type"))
    if not isinstance(types, list) or any(x not in ("attention", "full_attention") for x in types):
        raise Unsupported("Granite with Mamba among its layer_types")


def _from_gguf(settings: Fields) -> dict[str, Any]:
    if not settings.flag("rope.scaling.finetuned", True):  # Its way of saying "unrotated".
        raise Unsupported("Granite without rotary positions")
    head_dim = settings.integer("embedding_length") // settings.integer("attention.head_count")
    return {
        "attention_multiplier": settings.values.get("attention.scale") or max(head_dim, 1) ** -0.5,
        "embedding_multiplier": settings.values.get("embedding_scale"),
        "residual_multiplier": settings.values.get("residual_scale"),
        "logits_scaling": settings.values.get("logit_scale"),
    }


GRANITE = Family("granite", describe, gguf=Gguf("granite", interleaved=True, config=_from_gguf))
GRANITE4 = Family(
    "granitemoehybrid", describe, {"num_local_experts": 8, "shared_intermediate_size": 1024}
)

"""Granite: Llama with four multipliers. Granite 4 names its MLP differently, and fuses it."""

from dataclasses import replace
from typing import Any

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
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


def _implied(config: Fields) -> dict[str, Any]:
    if not config.flag("rotated", True):
        raise Unsupported("Granite without rotary positions")
    usual = config.integer("head_dim") ** -0.5
    return {"attention_multiplier": config.values.get("attention_multiplier") or usual}


_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "rotated": "rope.scaling.finetuned",
}
_DEFAULTS = sizes(vocabulary=32000, width=4096, mlp=11008, layers=32, heads=32, context=2048)
_FOURTH = _DEFAULTS | {"num_local_experts": 8, "shared_intermediate_size": 1024}
_GGUF = Gguf("granite", interleaved=True, keys=_KEYS, implied=_implied)
GRANITE = Family("granite", describe, _DEFAULTS, _GGUF)
GRANITE4 = Family("granitemoehybrid", describe, _FOURTH)

"""What other projects write in a drafter's config.json, put in the DFlash authors' words."""

import logging
from typing import Any, NamedTuple

from blockdraft.formats.fields import Fields

logger = logging.getLogger(__name__)

# The names of one setting. Of those that a config has, the first counts.
_CAUSAL = ("is_causal", "causal", "dflash_query_causal")
_FROM_ANCHOR = ("sample_from_anchor", "shift_label")
_ROTATES_HALVES = ("rope_is_neox_style", "is_neox_style")
_TRANSLATED = (*_CAUSAL, *_FROM_ANCHOR, *_ROTATES_HALVES, "dspark_bonus_anchor", "use_gemma_norm")
# Other designs' additions, which change what a drafter computes.
_UNSUPPORTED = (
    *("attention_sink_bias", "attention_value_scale", "backbone_rotary_base"),
    *("use_swa", "swa_window_size", "draft_window_size", "zero_centered_gamma"),
    *("clip_attn_output", "clip_mlp_output", "pure_draft_prefix_len"),
)
_READ = (
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "projector_type"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "target_hidden_size", "relay_size"),
    *("selector_rank", "selector_top_k", "selector_generator_size"),
    *("markov_rank", "markov_head_type"),
)
# How the settings start that serve only training or a confidence head, or repeat the shapes.
_HARMLESS = ("num_anchors", "loss_", "confidence_", "enable_confidence", "attention_mode")


class Conventions(NamedTuple):
    """How a checkpoint's tensors differ from the authors'."""

    interleaved: bool = False  # Rotation pairs neighbours, rather than a head's two halves.
    offset_norms: bool = False  # A norm multiplies by one plus its weight.


def standardised(config: Fields) -> tuple[Fields, Conventions]:
    """The config describes the tensors once their conventions are undone."""
    nested = config.nested("dflash_config")
    own = config.overlaid(nested.values)
    for key in _UNSUPPORTED:
        if own.values.get(key):
            raise own.error(key, "absent, since blockdraft does not implement it")
    own.choice("projector_type", ("dspark",), "dspark")
    known = (*_TRANSLATED, *_UNSUPPORTED, *_READ)
    if unknown := [key for key in nested.values if not (key in known or key.startswith(_HARMLESS))]:
        logger.warning(
            "%s sets %.200s, which blockdraft does not know, so the drafter may guess worse; "
            "the output is unaffected",
            *(config.source, ", ".join(unknown)),
        )

    values, section = _untranslated(config), _untranslated(nested)
    if (causal := _flag(own, _CAUSAL)) is not None:
        values["is_causal"] = causal
    if (from_anchor := _flag(own, _FROM_ANCHOR)) is not None:
        section["sample_from_anchor"] = from_anchor
    elif "dspark_bonus_anchor" in own:
        section["sample_from_anchor"] = not own.flag("dspark_bonus_anchor")
    if values.get("architectures") == ["Qwen3DSparkModel"]:
        values = _as_deepspec_runs_it(values)
    conventions = Conventions(_flag(own, _ROTATES_HALVES) is False, own.flag("use_gemma_norm"))
    return Fields(values | {"dflash_config": section}, config.source), conventions


def _flag(config: Fields, names: tuple[str, ...]) -> bool | None:
    return next((config.flag(name) for name in names if name in config), None)


def _untranslated(config: Fields) -> dict[str, Any]:
    return {key: value for key, value in config.given.items() if key not in _TRANSLATED}


def _as_deepspec_runs_it(values: dict[str, Any]) -> dict[str, Any]:
    """DeepSpec copies the target's config, but builds Qwen3's layers, which rotate whole heads."""
    kept = {
        key: _without_share(value) if key.startswith("rope_") and type(value) is dict else value
        for key, value in _without_share(values).items()
    }
    return kept | {"model_type": "qwen3"}


def _without_share(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "partial_rotary_factor"}

"""A model as llama.cpp's converter writes it, with the conversion undone."""

from typing import Any

import numpy as np

from blockdraft.errors import BlockdraftError, Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.models.families import FAMILIES
from blockdraft.models.sources import Contents
from blockdraft.models.sources.gguf_weights import GgufWeights

_COMPANIONS = {
    "clip": "a multimodal projector",
    **dict.fromkeys(("dflash", "dspark", "eagle3"), "a drafter"),
}
_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
}
_OPTIONAL = {
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "rope_theta": "rope.freq_base",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}
_SCALING = {
    "rope_type": "type",
    "factor": "factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
    "attention_factor": "yarn_attn_factor",
    "mscale_all_dim": "yarn_log_multiplier",
}
_UNSUPPORTED = ("expert_count", "rope.dimension_sections", "pooling_type")
_ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def read_gguf(file: GgufFile) -> Contents:
    architecture = str(file.metadata.get("general.architecture"))
    is_adapter = file.metadata.get("general.type") == "adapter"
    if what := "an adapter" if is_adapter else _COMPANIONS.get(architecture):
        raise BlockdraftError(f"{file.source} is {what}, not a model; give the model's own GGUF")
    for family in FAMILIES.values():
        if (dialect := family.gguf) and dialect.architecture == architecture:
            break
    else:
        raise Unsupported(f"the architecture {architecture:.40}")

    settings = _settings(file, architecture)
    for key in _UNSUPPORTED:
        if settings.values.get(key):
            raise Unsupported(f"{architecture} with {key}")
    if not settings.flag("attention.causal", True):
        raise Unsupported(f"{architecture} without attention.causal")
    values = _config(file, settings) | dict(dialect.config(settings))
    config = Fields(values | {"model_type": family.model_type}, file.source)
    spec = family.describe(config := config.with_defaults(family.defaults))
    weights = GgufWeights(file, spec, interleaved=dialect.interleaved)
    weights.check(spec.shapes(), redundant=_ROPE_TENSORS)
    return Contents(spec, weights, config, _names(file))


def _settings(file: GgufFile, architecture: str) -> Fields:
    """The architecture's own keys. A list that is the same for every layer becomes its value."""
    own = {}
    for key, value in file.metadata.items():
        if key.startswith(f"{architecture}."):
            uniform = isinstance(value, list) and value and value.count(value[0]) == len(value)
            uniform = uniform and not key.endswith("_pattern")
            own[key.removeprefix(f"{architecture}.")] = value[0] if uniform else value
    return Fields(own, file.source)


def _config(file: GgufFile, settings: Fields) -> dict[str, Any]:
    config: dict[str, Any] = {name: settings.integer(key) for name, key in _SIZES.items()}
    config |= {name: settings.values.get(key) for name, key in _OPTIONAL.items()}
    usual = max(1, config["hidden_size"] // config["num_attention_heads"])
    head_dim = settings.integer("attention.key_length", usual)
    pattern = settings.values.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        config["layer_types"] = ["sliding_attention" if x else "full_attention" for x in pattern]
    elif pattern is not None:
        config["sliding_window_pattern"] = pattern
    return config | {
        "vocab_size": next(iter(file.shapes.get("token_embd.weight", ())), 1),
        "attention_bias": any(f"blk.0.attn_{x}.bias" in file.shapes for x in ("q", "qkv")),
        "mlp_bias": "blk.0.ffn_up.bias" in file.shapes,
        "partial_rotary_factor": settings.integer("rope.dimension_count", head_dim) / head_dim,
        "rope_parameters": None,
        "rope_scaling": _rope_scaling(file, settings),
    }


def _rope_scaling(file: GgufFile, settings: Fields) -> dict[str, Any]:
    fixed, short, long = (_factors(file, name) for name in _ROPE_TENSORS)
    if fixed or long:  # Llama 3's scaling is stored as what it does: a divisor for each frequency.
        return {
            "rope_type": "longrope",
            "short_factor": fixed or short,
            "long_factor": fixed or long,
            "attention_factor": settings.number("rope.scaling.attn_factor", 1),
        }
    keys = {name: f"rope.scaling.{key}" for name, key in _SCALING.items()}
    scaling = {name: settings.values[key] for name, key in keys.items() if key in settings}
    if scaling.get("rope_type") == "none" or not scaling.get("factor"):
        return {}
    return {"rope_type": "linear", "mscale": 1} | scaling


def _factors(file: GgufFile, name: str) -> list[float]:
    if name not in file.shapes:
        return []
    if file.types[name] != "F32" or len(file.shapes[name]) != 1 or file.shapes[name][0] > 4096:
        raise BlockdraftError(
            f"{name} in {file.source} is no short vector; convert the model again"
        )
    return list(file.raw(name).view(np.float32).tolist())


def _names(file: GgufFile) -> tuple[str, ...]:
    name, *parts = (
        str(file.metadata.get(f"general.{key}", ""))
        for key in ("name", "basename", "size_label", "finetune")
    )
    return name, "-".join(parts)

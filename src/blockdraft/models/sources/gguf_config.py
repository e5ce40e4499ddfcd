"""A GGUF file's settings as a transformers config. One that is not understood is refused."""

from typing import Any

import numpy as np

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.formats.gguf.header import damaged
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.models.family import Gguf
from blockdraft.models.parts import layer_count

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
# Each setting's name in a config, and in a file after the architecture's name.
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "layer_types": "attention.sliding_window_pattern",
    "is_causal": "attention.causal",
    "partial_rotary_factor": "rope.dimension_count",
    "rope_theta": "rope.freq_base",
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "older_factor": "rope.scale_linear",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "rotary_scale": "rope.scaling.attn_factor",
    "yarn_scale": "rope.scaling.yarn_attn_factor",
    "extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
}
# How the settings start that the tensors' shapes repeat, or that are for parts which a text lacks.
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "attention.value_length", "rope.scaling.finetuned"),
    *("attention.layer_norm_epsilon", "expert_used", "expert_shared", "expert_group", "ssm."),
    *("vision.", "mm.", "deepstack_mapping", "n_deepstack_layers"),
)


def read_config(file: GgufFile, model_type: str, dialect: Gguf) -> Fields:
    prefix = f"{dialect.architecture}."
    spelling = {name: prefix + key for name, key in (_KEYS | dict(dialect.keys)).items()}
    for key, value in file.metadata.items():
        unknown = key.startswith(prefix) and key not in spelling.values()
        unknown = unknown and not key.removeprefix(prefix).startswith(_HARMLESS)
        if value and (unknown or ".hadamard." in key):  # Its weights are rotated.
            raise Unsupported(f"the setting {key!r:.80}")
    values = {name: _setting(key, file.metadata.get(key)) for name, key in spelling.items()}
    spelling |= {"short_factor": "a rotary tensor", "long_factor": "a rotary tensor"}
    config = Fields(values, file.source, spelling)
    usual = max(1, config.integer("hidden_size") // config.integer("num_attention_heads"))
    head_dim = config.integer("head_dim", usual)
    return config.overlaid(
        {
            "model_type": model_type,
            "head_dim": head_dim,
            "rms_norm_eps": config.number("rms_norm_eps"),
            "attention_bias": any(f"blk.0.attn_{x}.bias" in file.shapes for x in ("q", "qkv")),
            "mlp_bias": "blk.0.ffn_up.bias" in file.shapes,
            "lacks_values": _count(file, ".attn_k.weight") > _count(file, ".attn_v.weight"),
            **{flag: name in file.shapes for flag, name in dialect.flags.items()},
            "layer_types": _layer_types(config),
            "partial_rotary_factor": config.integer("partial_rotary_factor", head_dim) / head_dim,
            "rope_type": "default",
            "rope_parameters": {},
            "rope_scaling": _rope_scaling(file, config),
        }
    )


def _count(file: GgufFile, suffix: str) -> int:
    return sum(name.endswith(suffix) for name in file.shapes)


def _setting(key: str, value: Any) -> Any:
    """A list has an item for each layer. Flags become numbers, and equal sizes become one."""
    if not (isinstance(value, list) and value):
        return value
    if key.endswith("_pattern"):
        return [int(item) if isinstance(item, bool) else item for item in value]
    return value[0] if value.count(value[0]) == len(value) else value


def _layer_types(config: Fields) -> list[str] | None:
    """From a flag for each layer, or a period whose last layer has no window."""
    if (pattern := config.values.get("layer_types")) is None:
        return None
    if not isinstance(pattern, list):
        period, layers = config.integer("layer_types", minimum=0), range(layer_count(config))
        pattern = [not period or (layer + 1) % period for layer in layers]
    return ["sliding_attention" if sliding else "full_attention" for sliding in pattern]


def _rope_scaling(file: GgufFile, config: Fields) -> dict[str, Any]:
    kind = config.values.get("rope_type", "linear")
    factor = config.values.get("factor", config.values.get("older_factor"))
    stretched = kind != "none" and factor and factor != 1
    fixed, short, long = (_divisors(file, name) for name in ROPE_TENSORS)
    scale = config.number("rotary_scale", 1)
    if fixed or short or long:  # Llama 3's scaling, too, is stored as a divisor for each frequency.
        if stretched:
            raise Unsupported("two kinds of rotary scaling at once")
        divisors = {"short_factor": fixed or short, "long_factor": fixed or long}
        return {"rope_type": "longrope", "factor": 1, "attention_factor": scale, **divisors}
    if scale != 1 or config.values.get("extrapolation_factor", 1) != 1:
        raise Unsupported("rotary scaling with an attn_factor or a yarn_ext_factor")
    if not stretched:
        return {}
    # The converter writes vLLM's attn_factor under the same key as transformers' attention_factor.
    # It is a correction below 1, which transformers and llama.cpp both ignore.
    own_scale = config.values.get("yarn_scale") if config.number("yarn_scale", 1) >= 1 else None
    return {"rope_type": kind, "factor": factor, "mscale": 1, "attention_factor": own_scale}


def _divisors(file: GgufFile, name: str) -> list[float]:
    if name not in file.shapes:
        return []
    if file.types[name] != "F32" or len(file.shapes[name]) != 1 or file.shapes[name][0] > 4096:
        raise damaged(file.source, f"{name} is not a short float32 vector")
    return list(file.raw(name).view(np.float32).tolist())

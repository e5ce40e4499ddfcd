"""Gemma 2 and 3: a norm after each branch too, and windows in most layers.

Gemma 2 caps its scores. Gemma 3 normalises queries and keys, and its windows rotate faster.
"""

from typing import Any

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf, sizes
from blockdraft.models.parts import Parts, sliding_layers, window_of
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import Branch, Layer, ModelSpec


def describe(config: Fields) -> ModelSpec:
    third = config.values["model_type"] == "gemma3_text"
    for option in ("use_bidirectional_attention", *["attn_logit_softcapping"] * third):
        if config.values.get(option):
            raise Unsupported(f"Gemma with {option}")
    activation = config.values.get("hidden_activation", "gelu_pytorch_tanh")
    parts = Parts.read(config.overlaid({"hidden_act": activation}), norm_offset=1)
    period = config.integer("sliding_window_pattern", 6) if third else 2
    sliding = sliding_layers(config, lambda i: (i + 1) % period > 0)
    by_kind = _rotary_settings(config) if third else (config, config)
    rotaries = [Rotary.read(settings, parts.head_dim) for settings in by_kind]

    def layer(i: int) -> Layer:
        attention = parts.attention(
            i,
            rotaries[sliding[i]],
            bias=config.flag("attention_bias"),
            qk_norm=third,
            window=window_of(config) * sliding[i],
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            cap=_cap(config, "attn_logit_softcapping"),
        )
        before, after = (parts.norm(i, f"{x}_layernorm") for x in ("input", "post_attention"))
        pre, post = (parts.norm(i, f"{x}_feedforward_layernorm") for x in ("pre", "post"))
        return Layer(Branch(before, attention, after), Branch(pre, parts.mlp(i), post))

    cap = _cap(config, "final_logit_softcapping")
    return parts.model(config, layer, embedding_scale=parts.hidden_size**0.5, logit_cap=cap)


def _cap(config: Fields, key: str) -> float:
    return config.number(key) if config.values.get(key) else 0


def _rotary_settings(config: Fields) -> tuple[Fields, Fields]:
    """For full attention, and for windows. An older config scales only the former."""
    kinds = config.nested("rope_parameters")
    full = {"rope_theta": config.number("rope_theta", 1e6)} | kinds.section("full_attention")
    local = {"rope_theta": config.number("rope_local_base_freq", 1e4)}
    return (
        config.overlaid({"rope_scaling": full | config.section("rope_scaling")}),
        config.overlaid({"rope_scaling": local | kinds.section("sliding_attention")}),
    )


def _implied(config: Fields) -> dict[str, Any]:
    # A file omits the scores' scale. Only the 27B of each generation differs from the head size.
    scalar = config.integer("head_dim")
    if config.integer("num_hidden_layers") in (46, 62):
        scalar = config.integer("hidden_size") // config.integer("num_attention_heads")
    implied = {"query_pre_attn_scalar": scalar}
    if config.values["model_type"] == "gemma2":  # Its first files lack these.
        return implied | {x: _SECOND[x] for x in ("sliding_window", *_CAPS) if x not in config}
    return (
        implied if config.values.get("sliding_window") else implied | {"sliding_window_pattern": 1}
    )


_CAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
_SECOND = sizes(vocabulary=256000, width=2304, mlp=9216, layers=26, heads=8, context=8192)
_SECOND |= {"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
_SECOND |= {"sliding_window": 4096, "tie_word_embeddings": True, **_CAPS}
_THIRD = _SECOND | dict.fromkeys(_CAPS) | {"vocab_size": 262208, "max_position_embeddings": 131072}
_KEYS = {key: key for key in _CAPS}
_KEYS_3 = _KEYS | {"rope_local_base_freq": "rope.freq_base_swa"}
GEMMA2 = Family("gemma2", describe, _SECOND, Gguf("gemma2", keys=_KEYS, implied=_implied))
GEMMA3 = Family("gemma3_text", describe, _THIRD, Gguf("gemma3", keys=_KEYS_3, implied=_implied))

"""Gemma 2 and 3: a norm after each branch too, and windows in most layers.

Gemma 2 caps its scores. Gemma 3 normalises queries and keys, and its windows rotate faster.
"""

from typing import Any

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.family import Family, Gguf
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


def _from_gguf(settings: Fields) -> dict[str, Any]:
    # The file omits the scores' scale. Only the 27B of each generation differs from the head size.
    head_dim = settings.integer("attention.key_length")
    if settings.integer("block_count") in (46, 62):
        head_dim = settings.integer("embedding_length") // settings.integer("attention.head_count")
    caps = {key: settings.values.get(key) for key in _CAPS if key in settings}
    return caps | {
        "query_pre_attn_scalar": head_dim,
        "rope_local_base_freq": settings.values.get("rope.freq_base_swa"),
    }


_CAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
# The config of a multimodal Gemma leaves out whatever has these values.
_DEFAULTS = {
    **{"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256},
    **{"query_pre_attn_scalar": 256, "sliding_window": 4096, "tie_word_embeddings": True},
}
GEMMA2 = Family(
    "gemma2",
    describe,
    defaults=_DEFAULTS | _CAPS | {"vocab_size": 256000, "max_position_embeddings": 8192},
    gguf=Gguf("gemma2", config=_from_gguf),
)
GEMMA3 = Family(
    "gemma3_text",
    describe,
    defaults=_DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072},
    gguf=Gguf("gemma3", config=_from_gguf),
)

"""Gemma 4: wider heads in full attention, layers that share a cache, and a second embedding."""

from dataclasses import replace
from typing import Any

from blockdraft.errors import Unsupported
from blockdraft.formats.fields import Fields
from blockdraft.models.family import EXPERT_KEYS, Family, Gguf, sizes
from blockdraft.models.parts import (
    Parts,
    sliding_layers,
    window_of,
)
from blockdraft.models.rotary import Rotary
from blockdraft.models.spec import (
    Branch,
    ExpertNorms,
    Experts,
    InputBranch,
    Layer,
    LayerInputs,
    Mlp,
    ModelSpec,
    Norm,
    Projection,
    Tensor,
)


def describe(config: Fields) -> ModelSpec:
    if config.values.get("use_bidirectional_attention") == "all":
        raise Unsupported("Gemma with use_bidirectional_attention")
    config = config.overlaid({"hidden_act": config.values.get("hidden_activation")})
    base = Parts.read(config)
    if base.activation != "gelu_tanh":
        raise Unsupported("Gemma 4 with another hidden_activation")
    sliding = [*sliding_layers(config, lambda i: (i + 1) % 6 > 0)[:-1], False]
    first_sharing = base.layers - config.integer("num_kv_shared_layers", 0, minimum=0)
    sources = {kind: i for i, kind in enumerate(sliding) if i < first_sharing}
    if len(sources) < len(set(sliding)):
        raise config.error("num_kv_shared_layers", "few enough to leave each kind of layer a cache")
    width, size = base.hidden_size, config.integer("hidden_size_per_layer_input", 0, minimum=0)

    def layer(i: int) -> Layer:
        shares = i >= first_sharing
        parts = _parts_of(config, sources[sliding[i]] if shares else i, sliding[i])
        attention = parts.attention(
            i,
            _rotary(config, parts.head_dim, sliding[i]),
            bias=config.flag("attention_bias"),
            qk_norm=True,
            norms_values=True,
            scale=1,
            window=window_of(config) * sliding[i],
            source_layer=sources[sliding[i]] if shares else None,
        )
        if config.flag("attention_k_eq_v") and not sliding[i]:
            attention = replace(attention, v=attention.k)
        doubled = shares and config.flag("use_double_wide_mlp")
        mlp = replace(parts, mlp_size=parts.mlp_size * (1 + doubled)).mlp(i)
        body = _experts(config, parts, i, mlp) if config.flag("enable_moe_block") else mlp
        before, after = (parts.norm(i, f"{x}_layernorm") for x in ("input", "post_attention"))
        pre, post = (parts.norm(i, f"{x}_feedforward_layernorm") for x in ("pre", "post"))
        from_input = InputBranch(
            Projection(parts.module(i, "per_layer_input_gate"), size, width),
            Projection(parts.module(i, "per_layer_projection"), width, size),
            parts.norm(i, "post_per_layer_input_norm"),
        )
        return Layer(
            Branch(before, attention, after),
            Branch(pre, body, post),
            from_input if size else None,
            Tensor(parts.module(i, "layer_scalar"), (1,)),
        )

    inputs = LayerInputs(
        Tensor("model.embed_tokens_per_layer.weight", (base.vocab_size, base.layers * size)),
        Projection("model.per_layer_model_projection", base.layers * size, width),
        Norm("model.per_layer_projection_norm", size, base.eps),
    )
    cap = (
        config.number("final_logit_softcapping")
        if config.values.get("final_logit_softcapping")
        else 0
    )
    spec = base.model(config, layer, embedding_scale=width**0.5, logit_cap=cap)
    return replace(spec, layer_inputs=inputs if size else None)


def _parts_of(config: Fields, layer: int, sliding: bool) -> Parts:
    """A config lists the layers that differ, or gives the sizes of all full attention."""
    own: dict[str, Any] = {}
    if "per_layer_config" in config:
        listed = config.nested("per_layer_config")
        own = next(
            (listed.section(x) for x in listed.values if x.lstrip("0") == str(layer or "")), {}
        )
        for key in own.keys() - {"head_dim", "num_key_value_heads"}:
            raise Unsupported(f"Gemma 4 with {key:.40} in its per_layer_config")
    elif not sliding:
        own = {"head_dim": config.values.get("global_head_dim", 512)}
        if config.flag("attention_k_eq_v"):
            own["num_key_value_heads"] = config.values.get("num_global_key_value_heads")
    return Parts.read(config.overlaid(own))


def _rotary(config: Fields, head_dim: int, sliding: bool) -> Rotary:
    kind = "sliding_attention" if sliding else "full_attention"
    if "rope_parameters" not in config:
        config = config.overlaid({"rope_parameters": {"full_attention": _FULL_ROTARY}})
    own = config.nested("rope_parameters").section(kind)
    return Rotary.read(config.overlaid({"rope_scaling": {"rope_type": "default"} | own}), head_dim)


def _experts(config: Fields, parts: Parts, i: int, shared: Mlp) -> Experts:
    config = config.overlaid({"num_experts_per_tok": config.integer("top_k_experts")})
    count = config.integer("num_experts")
    norms = (
        "pre_feedforward_layernorm_2",
        "post_feedforward_layernorm_2",
        "post_feedforward_layernorm_1",
    )
    router = Tensor(parts.module(i, "router.scale"), (parts.hidden_size,))
    return replace(
        parts.experts(i, config, count, module="experts", router="router.proj"),
        scales=Tensor(parts.module(i, "router.per_expert_scale"), (count,)),
        shared=shared,
        norms=ExpertNorms(router, *(parts.norm(i, name) for name in norms)),
    )


def _implied(config: Fields) -> dict[str, Any]:
    """A file's usual keys describe full attention, and some sizes are listed for each layer."""
    heads, mlp = config.integers("num_key_value_heads"), config.integers("intermediate_size")
    full = {"rope_theta": config.number("rope_theta"), **config.section("rope_scaling")}
    local = {"rope_theta": config.number("local_rope_theta", 1e4)}
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "intermediate_size": min(mlp, default=0),
        "use_double_wide_mlp": len(mlp) > 1,
        "head_dim": config.integer("local_head_dim"),
        "global_head_dim": config.integer("head_dim"),
        "num_key_value_heads": heads[0] if heads else 0,
        "num_global_key_value_heads": heads[-1] if heads else 0,
        "attention_k_eq_v": config.flag("lacks_values"),
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "enable_moe_block": bool(config.values.get("num_experts")),
        "top_k_experts": config.values.get("num_experts_per_tok"),
    }


_KEYS = EXPERT_KEYS | {
    "local_head_dim": "attention.key_length_swa",
    "local_rope_theta": "rope.freq_base_swa",
    "local_rotated": "rope.dimension_count_swa",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
}
_DEFAULTS = sizes(vocabulary=262144, width=2304, mlp=9216, layers=30, heads=8, context=131072)
_DEFAULTS |= {"num_key_value_heads": 4, "head_dim": 256, "hidden_size_per_layer_input": 256}
_DEFAULTS |= {"sliding_window": 512, "tie_word_embeddings": True}
_DEFAULTS["hidden_activation"] = "gelu_pytorch_tanh"
_FULL_ROTARY = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_GGUF = Gguf("gemma4", keys=_KEYS, implied=_implied)
GEMMA4 = Family("gemma4_text", describe, _DEFAULTS, _GGUF, varies_by_layer=True)
_UNIFIED = {"hidden_size_per_layer_input": 0, "sliding_window": 1024}
_UNIFIED |= {"max_position_embeddings": 262144}
GEMMA4_UNIFIED = Family("gemma4_unified_text", describe, _DEFAULTS | _UNIFIED, varies_by_layer=True)

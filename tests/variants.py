"""Settings for `tiny.model` that turn on everything that each family can do."""

import numpy as np
import tiny
import torch
import transformers

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 2.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}
ODD = {"hidden_size": 35, "num_attention_heads": 5, "num_key_value_heads": 1, "head_dim": 38}
BIASED = {"attention_bias": True, "mlp_bias": True}
MIXED = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"]
MULTIPLIERS = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
}
GRANITE4 = MULTIPLIERS | {
    "family": "granitemoehybrid",
    "layer_types": ["attention"] * 4,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 61,
    "mamba_n_heads": 4,
}
GEMMA = {"sliding_window": 9, "query_pre_attn_scalar": 12}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
DELTA_NET = {"linear_num_key_heads": 2, "linear_key_head_dim": 10, "head_dim": 16}
DELTA_NET |= {"linear_num_value_heads": 6, "linear_value_head_dim": 37, "initializer_range": 0.1}
GEMMA4 = {"family": "gemma4_text", "sliding_window": 9, "global_head_dim": 16}
GEMMA4 |= {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 0}
ALTERNATING = ["sliding_attention", "full_attention"]


def rotary(scaling=(), **more):
    return {"rope_parameters": {"rope_theta": 500.0, **dict(scaling), **more}}


def longrope(pairs, original, **more):
    short, long = np.random.default_rng(0).uniform(1, 4, (2, pairs)).tolist()
    factors = {"rope_type": "longrope", "short_factor": short, "long_factor": long}
    return rotary(factors, **more) | {"original_max_position_embeddings": original}


FAMILIES = {
    "llama": {},
    "qwen2": {"family": "qwen2", **SLIDING},
    "qwen3": {"family": "qwen3", **SLIDING},
    "smollm3": {"family": "smollm3", **SLIDING, **BIASED, "no_rope_layers": [1, 0, 1, 0]},
    "granite": {"family": "granite", **MULTIPLIERS, **BIASED},
    "granite 4": GRANITE4 | {"position_embedding_type": "rope"},
    "mistral": {"family": "mistral", "sliding_window": 9},
    "ministral": {"family": "ministral", "sliding_window": 9, "layer_types": MIXED},
    "ministral 3": {
        "family": "ministral3",
        **rotary(
            YARN,
            factor=32.0,
            original_max_position_embeddings=16,
            llama_4_scaling_beta=0.3,
            mscale=1.0,
            mscale_all_dim=1.0,
        ),
    },
    "gemma 2": {
        **{"family": "gemma2", **GEMMA},
        **{"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    },
    "gemma 3": {
        **{"family": "gemma3_text", **GEMMA, "layer_types": MIXED},
        "rope_parameters": {
            "full_attention": LINEAR | {"rope_theta": 500.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
        },
    },
    "phi 3": {"family": "phi3", "sliding_window": 9},
    "phi 4": {"family": "phi3", **longrope(3, 64, partial_rotary_factor=0.5)},
    "qwen3 moe": {"family": "qwen3_moe", **EXPERTS, "norm_topk_prob": True},
    "qwen3.5": {"family": "qwen3_5_text", **DELTA_NET},
    "qwen3.5 moe": {
        **{"family": "qwen3_5_moe_text", **DELTA_NET, **EXPERTS},
        "shared_expert_intermediate_size": 19,
    },
    "gemma 4": {
        **{**GEMMA4, "layer_types": 2 * ALTERNATING, "final_logit_softcapping": 3.0},
        **{
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 7,
        },
    },
    "gemma 4 unified": {
        **{"family": "gemma4_unified_text", "sliding_window": 9, "global_head_dim": 16},
        **{"layer_types": 2 * ALTERNATING},
    },
    "gemma 4 moe": {
        **{**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        **{"enable_moe_block": True, **EXPERTS, "top_k_experts": 3, "layer_types": 2 * ALTERNATING},
    },
    "gpt-oss": {
        **{"family": "gpt_oss", "sliding_window": 9, "intermediate_size": 32},
        **{"num_local_experts": 5, "num_experts_per_tok": 2, "initializer_range": 0.3},
    },
    "lfm2": {
        **{"family": "lfm2", "layer_types": ["conv", "conv", "full_attention", "conv"]},
        "block_multiple_of": 8,
    },
    "lfm2 moe": {
        **{"family": "lfm2_moe", "layer_types": ["conv", "conv", "full_attention", "conv"]},
        **{**EXPERTS, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    },
    "qwen3 next": {
        **{"family": "qwen3_next", **DELTA_NET, **EXPERTS},
        "shared_expert_intermediate_size": 19,
    },
    "glm": {"family": "glm"},
    "glm 4": {"family": "glm4"},
    "glm 4 moe": {
        **{"family": "glm4_moe", **EXPERTS, "n_routed_experts": 7, "n_shared_experts": 2},
        **{"routed_scaling_factor": 2.5, "attention_bias": True, "use_qk_norm": True},
    },
}
AXES = rotary(mrope_section=[2, 2, 2])
# For `made_with_vision`, since transformers has no class for their text alone.
WITH_VISION = {"qwen2_vl": AXES, "qwen2_5_vl": AXES, "qwen3_vl": AXES}
WITH_VISION["qwen3_vl_moe"] = AXES | EXPERTS
WITH_VISION["muse_glimmer"] = {"sliding_window": 9, "post_norm_eps": 0.01, "qk_scale_factor": 1.7}
VARIANTS = FAMILIES | {
    "tied": {"tie_word_embeddings": True},
    "biased": BIASED,
    "odd sizes": ODD,
    "llama3 rotary": rotary(LLAMA3),
    "linear rotary": rotary(LINEAR),
    "qwen3 odd sizes": {"family": "qwen3", "attention_bias": True, **ODD},
    "qwen3 yarn": {"family": "qwen3", **rotary(YARN)},
    "qwen2 tuned yarn": {
        "family": "qwen2",
        **rotary(YARN, beta_fast=8.0, beta_slow=2.0, truncate=False, attention_factor=1.3),
    },
    "smollm3 plain": {"family": "smollm3"},
    "granite 4 unrotated": GRANITE4 | {"position_embedding_type": "nope"},
    "mistral without a window": {"family": "mistral", "sliding_window": None},
    "gemma 2 scaled": {"family": "gemma2", **GEMMA, "query_pre_attn_scalar": 5, **BIASED},
    "gemma 3 plain": {"family": "gemma3_text", **GEMMA, "num_hidden_layers": 7},
    "phi 3 short": {"family": "phi3", **longrope(6, 512)},
    "qwen3 moe in places": {
        **{"family": "qwen3_moe", **EXPERTS, "use_sliding_window": True, "sliding_window": 9},
        **{"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    },
    "lfm2 biased": {"family": "lfm2", "full_attn_idxs": [1], "conv_bias": True, "conv_L_cache": 1},
}


def made_from(settings, **changes):
    made = tiny.model(**settings | changes)
    made.set_attn_implementation("eager")  # The others drop Gemma 2's cap.
    made.set_experts_implementation("eager")  # The other needs round sizes.
    return made


def made_with_vision(kind, **changes):
    text = tiny.SHAPE | WITH_VISION[kind] | changes
    vision = {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0], "embed_dim": 16}
    vision |= dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 16)
    if kind == "muse_glimmer":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    adapter = {"out_hidden_size": 64, "projector_hidden_size": 16}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, **adapter
    )
    torch.manual_seed(0)
    made = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in made.model.language_model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    made.set_experts_implementation("eager")
    return made.eval()


def assert_matches(target, reference, tolerance=3e-4):
    """Logits and features, for a prompt, a single token and a chain."""
    text, taps, cache = tiny.tokens(90), (2, 0, len(target.spec.layers) - 1), target.new_cache(0)
    parts = [tiny.feed(target, cache, part, taps) for part in (text[:70], text[70:71], text[71:])]
    logits, features = (np.concatenate(each) for each in zip(*parts, strict=True))
    with torch.no_grad():
        output = reference(input_ids=torch.tensor([text]), output_hidden_states=True)
    np.testing.assert_allclose(logits, output.logits[0], atol=tolerance)
    states = torch.cat([output.hidden_states[tap + 1][0] for tap in taps], dim=-1)
    np.testing.assert_allclose(features, states, atol=7 * tolerance)

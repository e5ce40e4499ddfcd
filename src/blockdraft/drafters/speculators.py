"""The layout of vLLM's `speculators` library, translated to and from the authors' config."""

from typing import Any

from blockdraft.drafters.designs import DESIGNS
from blockdraft.formats.fields import Fields

_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_DFLASH2_DEFAULTS = (2, 16, 256, 16)
_DSPARK_KEYS = (
    "markov_rank",
    "markov_head_type",
    "enable_confidence_head",
    "confidence_head_with_markov",
)
_LIBRARY_KEYS = (
    *("speculators_model_type", "speculators_config", "speculators_version", "model_type"),
    *("transformer_layer_config", "aux_hidden_state_layer_ids", "sliding_window_non_causal"),
    *("draft_vocab_size", "target_hidden_size", "auto_map"),
)


def is_speculators(config: Fields) -> bool:
    return "speculators_model_type" in config


def to_authors(config: Fields) -> Fields:
    kind = config.choice("speculators_model_type", ("dflash", "dflash2", "dspark"))
    second = kind == "dflash2"
    decoder = config.nested("transformer_layer_config")
    decoder.choice("model_type", ("llama", "qwen3"))
    hidden_size = decoder.integer("hidden_size")
    if config.integer("target_hidden_size", hidden_size) != hidden_size:
        raise config.error("target_hidden_size", "the drafter's own hidden size")
    # These ids count the embedding as layer 0.
    ids = config.integers("aux_hidden_state_layer_ids")
    if 0 in ids:
        raise config.error("aux_hidden_state_layer_ids", "layer outputs, which start at 1")

    own: dict[str, Any] = {
        "target_layer_ids": [layer - 1 for layer in ids],
        "block_size": (block_size := config.integer("block_size", 8)),
        "mask_token_id": config.integer("mask_token_id", minimum=0),
        "sample_from_anchor": config.flag(
            "sample_from_anchor", kind == "dspark" and _guesses(config) != block_size - 1
        ),
    }
    if second:
        defaults = zip(_DFLASH2_KEYS, _DFLASH2_DEFAULTS, strict=True)
        own |= {key: config.integer(key, default) for key, default in defaults}
    if kind == "dspark":
        own["markov_rank"] = config.integer("markov_rank", 256, minimum=0)
        own["markov_head_type"] = config.values.get("markov_head_type")
    heads = decoder.integer("num_attention_heads")
    others = {k: v for k, v in config.values.items() if k not in (*_LIBRARY_KEYS, *own)}
    return decoder.with_defaults(others).overlaid(
        {
            "architectures": [DESIGNS[kind].architectures[0]],
            "model_type": "qwen3",  # Queries and keys are normed even where it says llama.
            "head_dim": decoder.integer("head_dim", hidden_size // heads),
            "use_sliding_window": True,
            "is_causal": False if config.flag("sliding_window_non_causal", second) else None,
            "dflash_config": config.section("dflash_config") | own,
        }
    )


def _guesses(config: Fields) -> object:
    """It alone tells the alignment of a checkpoint that is older than `sample_from_anchor`."""
    match config.section("speculators_config").get("proposal_methods"):
        case [{"speculative_tokens": count}, *_]:
            return count
    return None


def from_authors(config: dict[str, Any], target_name: str, causal: bool) -> dict[str, Any]:
    """`config` has every DFlash setting spelled out in its `dflash_config`."""
    own = config["dflash_config"]
    kind = "dflash2" if "selector_rank" in own else "dspark" if "markov_rank" in own else "dflash"
    from_anchor = own.get("sample_from_anchor", False)
    guesses = own["block_size"] - 1 + from_anchor
    ours = ("architectures", "dflash_config", "num_target_layers", "is_causal", *own)
    return {
        "architectures": config["architectures"],
        "speculators_model_type": kind,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": guesses}],
            "verifier": {"name_or_path": target_name, "architectures": []},
        },
        "transformer_layer_config": {k: v for k, v in config.items() if k not in ours},
        "aux_hidden_state_layer_ids": [layer + 1 for layer in own["target_layer_ids"]],
        "block_size": own["block_size"],
        "mask_token_id": own["mask_token_id"],
        "draft_vocab_size": config["vocab_size"],
        "sliding_window_non_causal": not causal,  # vLLM applies it to full attention too.
        "sample_from_anchor": from_anchor,
        "dtype": config.get("dtype"),
    } | {key: own[key] for key in _DFLASH2_KEYS + _DSPARK_KEYS if key in own}

"""A new drafter's design: the settings that suit its model, and its config.json."""

import math
from typing import Any

from blockdraft.api.loading import Model
from blockdraft.drafters.design import Sizes
from blockdraft.drafters.designs import DESIGNS
from blockdraft.errors import BlockdraftError
from blockdraft.models.identity import Identity
from blockdraft.training.hardware import device_of
from blockdraft.training.recipe import Recipe

_NARROWING = next(design.name for design in DESIGNS.values() if design.narrows)
_WIDEST_ON_CPU = 512  # A wider model's drafter learns and drafts faster if it is narrower.
_WIDTH_MULTIPLE = 32
_LARGE_VOCABULARY = 65_536
_MOST_SHARDS = 8  # Of tensor parallelism, which has to divide the heads.


def suited_settings(model: Model, arch: object = None) -> dict[str, object]:
    """The defaults of a new run for this model and, if one was chosen, this design."""
    identity, on_cpu = model.target.identity, device_of(model.target).type == "cpu"
    settings: dict[str, object] = {}
    if model.tokenizer.has_thinking_switch:
        settings["thinking"] = "mixed"
    narrow = on_cpu and identity.hidden_size > _WIDEST_ON_CPU
    if arch == _NARROWING or (narrow and not arch):
        settings |= {"arch": _NARROWING, "taps": 4}
        if narrow:
            settings |= _narrowed(identity.hidden_size)
        if identity.vocab_size > _LARGE_VOCABULARY:
            settings["vocabulary"] = 2 * Recipe.vocabulary
    return settings


def drafter_config(recipe: Recipe, target: Identity, mask_token: int) -> dict[str, Any]:
    """In the spelling that other engines agree on. The plan has settled the recipe's sizes."""
    design, width = DESIGNS[recipe.arch], recipe.width or target.hidden_size
    if width > target.hidden_size or (width < target.hidden_size and not design.narrows):
        raise BlockdraftError(
            f"the setting width is {width}, and the model's is {target.hidden_size}; "
            f"no drafter can be wider, and only --arch {_NARROWING} narrower"
        )
    head_dim = design.new_head_dim(target.head_dim)
    heads = recipe.heads or _head_count(width, head_dim)
    own: dict[str, Any] = {
        # Where the anchor's own row guesses, a block takes a row less.
        "block_size": recipe.block_size - design.from_anchor,
        "mask_token_id": mask_token,
        "target_layer_ids": design.new_taps(recipe.taps, target.layers),
    }
    top_k = min(recipe.selector_top_k, target.vocab_size)
    own |= design.new_settings(Sizes(width, target.hidden_size, recipe.selector_rank, top_k))
    return {
        "architectures": [design.architectures[0]],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": target.vocab_size,
        "hidden_size": width,
        "intermediate_size": recipe.mlp_size or 2 * width,
        "hidden_act": "silu",
        "num_hidden_layers": recipe.layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": head_dim,
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
        "max_position_embeddings": target.max_positions,
        "layer_types": ["sliding_attention" if recipe.window else "full_attention"] * recipe.layers,
        "use_sliding_window": recipe.window > 0,
        "sliding_window": recipe.window or None,
        "is_causal": design.is_causal,
        "tie_word_embeddings": False,
        "num_target_layers": target.layers,
        "block_size": own["block_size"],
        "dflash_config": own,
    }


def _narrowed(hidden_size: int) -> dict[str, object]:
    half = hidden_size // 2 // _WIDTH_MULTIPLE * _WIDTH_MULTIPLE
    width = min(half, _WIDEST_ON_CPU)
    rate = Recipe.learning_rate * math.sqrt(_WIDEST_ON_CPU / width)
    return {"width": width, "learning_rate": round(rate, 4)}


def _head_count(width: int, head_dim: int) -> int:
    """For attention about two thirds as wide as the drafter."""
    heads = 2 * width / 3 / head_dim
    multiple = _MOST_SHARDS if heads >= _MOST_SHARDS else 2
    return multiple * max(1, round(heads / multiple))

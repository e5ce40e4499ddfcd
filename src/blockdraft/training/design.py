"""A new drafter's design: the settings that suit its model, and its config.json."""

import math
from typing import Any

from blockdraft.api.loading import Model
from blockdraft.drafters.config import ARCHITECTURES
from blockdraft.errors import BlockdraftError
from blockdraft.models.identity import Identity
from blockdraft.training.hardware import device_of
from blockdraft.training.recipe import Recipe

_CONV_GROUP = 16
_RELAY_HEAD_DIM = 64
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
    if arch == "relay" or (narrow and not arch):
        settings |= {"arch": "relay", "taps": 4}
        if narrow:
            settings |= _narrowed(identity.hidden_size)
        if identity.vocab_size > _LARGE_VOCABULARY:
            settings["vocabulary"] = 2 * Recipe.vocabulary
    return settings


def drafter_config(recipe: Recipe, target: Identity, mask_token: int) -> dict[str, Any]:
    """In the spelling that other engines agree on. The plan has settled the recipe's sizes."""
    is_relay, width = recipe.arch == "relay", recipe.width or target.hidden_size
    if width > target.hidden_size or (width < target.hidden_size and not is_relay):
        raise BlockdraftError(
            f"the setting width is {width}, and the model's is {target.hidden_size}; "
            "no drafter can be wider, and only --arch relay narrower"
        )
    head_dim = min(target.head_dim, _RELAY_HEAD_DIM) if is_relay else target.head_dim
    heads = recipe.heads or _head_count(width, head_dim)
    own: dict[str, Any] = {
        # Where the anchor's own row guesses, a block takes a row less.
        "block_size": recipe.block_size - (recipe.arch in ("dspark", "relay")),
        "mask_token_id": mask_token,
        "target_layer_ids": _taps(recipe, target.layers),
    }
    own |= _additions(recipe, target, width)
    return {
        "architectures": [ARCHITECTURES[recipe.arch]],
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
        "is_causal": is_relay,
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


def _taps(recipe: Recipe, layers: int) -> list[int]:
    count = recipe.taps
    if recipe.arch == "relay":  # The last is the final state, which training stores in any case.
        return sorted({max(0, round((i + 1) * layers / count) - 1) for i in range(count)})
    # Engines disagree on whether the last layer's output is normed, so taps stop before it.
    last = max(0, layers - 2)
    first = min(1, last) if count > 1 else last
    spacing = (last - first) / max(1, count - 1)
    return sorted({round(first + i * spacing) for i in range(count)})


def _additions(recipe: Recipe, target: Identity, width: int) -> dict[str, Any]:
    selector = {
        "selector_top_k": min(recipe.selector_top_k, target.vocab_size),
        "selector_generator_size": 2 * recipe.selector_rank,
    }
    match recipe.arch:
        case "dflash2":
            convolution = {"conv_kernel_size": 2, "conv_group_size": math.gcd(_CONV_GROUP, width)}
            return convolution | {"selector_rank": recipe.selector_rank} | selector
        case "dspark":
            return {"markov_rank": recipe.selector_rank, "sample_from_anchor": True} | selector
        case "relay":
            return {"target_hidden_size": target.hidden_size, "relay_size": 2 * width // 3}
    return {}

"""Common mistakes in a drafter's config, and the edits that might correct each."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from blockdraft.api.loading import Model
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.errors import BlockdraftError

_ROTARY_BASES = (1e4, 1e5, 5e5, 1e6, 1e7)
_WINDOWS = (256, 1024, 4096)
_MASK_CANDIDATES = 32
_OF_THE_MASK = ("mask_token_id", "input_embedding_scale")
_CAUSES = {
    "target_layer_ids": "taps",
    "rope_theta": "rotary_base",
    "mask_token_id": "mask_id",
    "input_embedding_scale": "embedding_scale",
    "is_causal": "causality",
    "sliding_window": "window",
}


class Repair(NamedTuple):
    cause: str
    change: str  # For a person to read.
    checkpoint: DrafterCheckpoint
    recorded: bool  # Whether it restores the value that training recorded.


def reachable_layers(checkpoint: DrafterCheckpoint, model: Model) -> tuple[int, ...]:
    near = {tap + shift for tap in checkpoint.config.taps for shift in (-1, 0, 1)}
    near.update(checkpoint.side.nested("trained_as").integers("target_layer_ids", ()))
    return tuple(sorted(near & set(range(model.target.identity.layers))))


def fitting_taps(checkpoint: DrafterCheckpoint, model: Model) -> Repair | None:
    """The repair for a drafter that would fit the model if its taps were not counted from one."""
    key = "target_layer_ids"
    recorded = checkpoint.side.section("trained_as").get(key)
    try:
        taps = recorded or [tap - 1 for tap in checkpoint.config.taps]
        repair = _repair(checkpoint, key, taps, bool(recorded))
        repair.checkpoint.check_shape(model.target.identity)
    except BlockdraftError:
        return None
    return repair


def repairs(checkpoint: DrafterCheckpoint, model: Model, longest: int) -> Iterator[list[Repair]]:
    """The candidate repairs for each setting. `longest` is the longest test text, in tokens."""
    current, recorded = checkpoint.config.interpretation(), checkpoint.side.section("trained_as")
    for key, values in _candidates(checkpoint, model, longest).items():
        if key in _OF_THE_MASK and not checkpoint.config.design.has_mask:
            continue
        if is_recorded := recorded.get(key, current[key]) != current[key]:
            values = [recorded[key]]
        elif key in recorded and key != "sliding_window":
            continue  # It is as in training, so any gain from another value would be chance.
        if others := [value for value in values if value != current[key]]:
            yield [_repair(checkpoint, key, value, is_recorded) for value in others]


def _candidates(checkpoint: DrafterCheckpoint, model: Model, longest: int) -> dict[str, list[Any]]:
    config, identity = checkpoint.config, model.target.identity
    layers, window = config.decoder.layers, max(checkpoint.windows)
    taps = [sorted(config.taps), *([tap + shift for tap in config.taps] for shift in (-1, 1))]
    windows = [x for x in _WINDOWS if min(x, window) < longest and len(set(config.causal)) == 1]
    return {
        "target_layer_ids": [x for x in taps if min(x) >= 0 and max(x) < identity.layers],
        "rope_theta": list(_ROTARY_BASES),
        "mask_token_id": _mask_candidates(model, config.mask_token, config.decoder.vocab_size),
        "input_embedding_scale": [1.0, identity.hidden_size**0.5],
        "is_causal": [[False] * layers, [True] * layers],
        "sliding_window": [[size] * layers for size in windows],
    }


def _mask_candidates(model: Model, current: int, vocab_size: int) -> list[int]:
    """Trainers take a spare added token, or the first id past them."""
    added = model.tokenizer.added_tokens
    likely = [current - 1, current + 1, vocab_size - 1, max(added, default=-1) + 1, *added[::-1]]
    known = range(min(vocab_size, model.target.vocab_size))
    return [token for token in dict.fromkeys(likely) if token in known][:_MASK_CANDIDATES]


def _repair(checkpoint: DrafterCheckpoint, key: str, value: Any, recorded: bool) -> Repair:
    config, values, cause = checkpoint.config, checkpoint.fields.values, _CAUSES[key]
    edits: dict[str, Any]
    if key == "rope_theta":
        sections = [name for name in ("rope_parameters", "rope_scaling") if values.get(name)]
        edits = {name: values[name] | {key: value} for name in sections}
        edits |= {key: value} if key in values else {}
    elif key == "is_causal":
        # Left out, it makes just the sliding layers causal.
        value = value[0] if len(set(value)) == 1 else None
        edits = {key: value}
    elif key == "sliding_window":
        kinds = ["sliding_attention" if size else "full_attention" for size in value]
        value = max(value) or None
        edits = {key: value, "use_sliding_window": bool(value), "layer_types": kinds}
        edits |= {"is_causal": config.causal[0]} if len(set(config.causal)) == 1 else {}
        if value and value < max(checkpoint.windows):
            cause = "context_length"
    else:
        edits = {"dflash_config": checkpoint.fields.section("dflash_config") | {key: value}}
    return Repair(
        cause, f"{key} to {json.dumps(value)}", checkpoint.edited(values | edits), recorded
    )

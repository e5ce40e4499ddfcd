"""Random models in the shapes of published ones, and the time that their steps take."""

import statistics
import time
from dataclasses import replace

import numpy as np

from blockdraft.arrays import to_bfloat16
from blockdraft.drafters.checkpoint import save_drafter
from blockdraft.drafters.config import DrafterConfig
from blockdraft.engine.protocols import Segment
from blockdraft.engine.tree import Tree
from blockdraft.formats.fields import Fields
from blockdraft.training.design import drafter_config
from blockdraft.training.recipe import Recipe

_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000,
}
QWEN3_4B = _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}
QWEN3_8B = _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12_288}
RELAY = Recipe(arch="relay", taps=4, width=512, layers=1, block_size=5)


def random_tensors(shapes):
    """Views of one repeated pattern: drawing billions of numbers would take minutes."""
    pattern = to_bfloat16(np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float32))
    sizes = {name: int(np.prod(shape)) for name, shape in shapes.items()}
    pool = np.resize(pattern, max(sizes.values()) + len(sizes))
    return {
        name: pool[offset : offset + sizes[name]].reshape(shape)
        if len(shape) > 1
        else to_bfloat16(np.ones(shape, np.float32))
        for offset, (name, shape) in enumerate(shapes.items())
    }


def save_paper_drafter(folder, target, changes=()):
    """Five layers and a block of 16, like the published drafters."""
    config = target | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 5,
        "num_target_layers": target["num_hidden_layers"],
        "block_size": 16,
        "dflash_config": {"mask_token_id": 1},
    }
    _save_random(folder, config | dict(changes))


def save_relay_drafter(folder, identity):
    recipe = replace(RELAY, width=min(RELAY.width, identity.hidden_size))
    _save_random(folder, drafter_config(recipe, identity, 1))


def _save_random(folder, config):
    shapes = DrafterConfig.read(Fields(config, "the benchmark")).shapes()
    save_drafter(folder, config, random_tensors(shapes), {})


def draft_seconds(target, drafter, repeats, context=64):
    """The median time to read three new features and draft a block."""
    segment = Segment(target.new_cache(context), Tree.chain(range(context)), 0)
    features = target.verify([segment], drafter.taps)[0].features(list(range(context)))
    memory, times = drafter.new_context(), []
    drafter.extend(memory, [features])
    for _ in range(repeats):
        started = time.perf_counter()
        drafter.extend(memory, [features[:3]])
        drafter.draft([memory], [[0]])[0].candidates([0])
        times.append(time.perf_counter() - started)
    return statistics.median(times)

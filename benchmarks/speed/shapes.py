"""Random models in the shapes of published ones."""

from dataclasses import replace

import numpy as np

from blockdraft.arrays import to_bfloat16
from blockdraft.drafters.checkpoint import save_drafter
from blockdraft.drafters.config import DrafterConfig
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


def paper_config(target):
    """Five layers and a block of 16, like the published drafters."""
    return target | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 5,
        "num_target_layers": target["num_hidden_layers"],
        "block_size": 16,
        "dflash_config": {"mask_token_id": 1},
    }


def save_paper_drafter(folder, target, changes=()):
    _save_random(folder, paper_config(target) | dict(changes))


def save_relay_drafter(folder, identity):
    recipe = replace(RELAY, width=min(RELAY.width, identity.hidden_size))
    _save_random(folder, drafter_config(recipe, identity, 1))


def _save_random(folder, config):
    shapes = DrafterConfig.read(Fields(config, "the benchmark")).shapes()
    save_drafter(folder, config, random_tensors(shapes), {})

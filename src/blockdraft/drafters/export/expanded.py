"""A drafter with everything spelled out: the common ground of all export formats."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockdraft.arrays import Array, to_bfloat16
from blockdraft.backends.protocols import LoadedTarget
from blockdraft.drafters.checkpoint import SELECTOR, DrafterCheckpoint, DrafterConfig
from blockdraft.drafters.selector import Codebooks
from blockdraft.errors import BlockdraftError


@dataclass(frozen=True)
class Expanded:
    config: DrafterConfig
    config_file: dict[str, Any]  # In the authors' layout.
    tensors: dict[str, Array]

    def refuse(self, format_name: str, features: dict[str, object]) -> None:
        for feature, present in features.items():
            if present:
                raise BlockdraftError(
                    f"the {format_name} format cannot express {feature}; choose another format"
                )


def expand(checkpoint: DrafterCheckpoint, target: LoadedTarget) -> Expanded:
    config, stored = checkpoint.config, checkpoint.tensors
    tensors = {name: stored[name] for name in stored.shapes}
    own: dict[str, Any] = {
        "block_size": config.block_size,
        "mask_token_id": config.mask_token,
        "target_layer_ids": list(config.taps),
        "input_embedding_scale": config.embedding_scale,
        "output_multiplier": config.logit_scale,
        "final_logit_softcapping": config.soft_cap,
    }
    if extra := config.dflash2:
        own |= {
            "conv_kernel_size": extra.conv_taps,
            "conv_group_size": extra.conv_group,
            "selector_rank": extra.rank,
            "selector_top_k": extra.top_k,
        }
    if extra and extra.generator_size:
        codebooks, tokens = Codebooks(checkpoint, target), np.arange(target.vocab_size)
        kept = f"{SELECTOR}hidden_projection.weight"
        tensors = {n: x for n, x in tensors.items() if n == kept or not n.startswith(SELECTOR)}
        for name, rows in (
            ("predecessor", codebooks.predecessors),
            ("successor", codebooks.successors),
        ):
            tensors[f"{SELECTOR}{name}_codebook"] = to_bfloat16(Codebooks.table(rows, tokens))

    # Runtimes differ in where they look for the block size, and none needs the remote code.
    config_file = {
        key: value for key, value in checkpoint.fields.values.items() if key != "auto_map"
    }
    config_file |= {
        "block_size": config.block_size,
        "num_target_layers": target.identity.layers,
        "dflash_config": {key: value for key, value in own.items() if value is not None},
    }
    return Expanded(config, config_file, tensors)

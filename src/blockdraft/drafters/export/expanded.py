"""A drafter with everything spelled out: the common ground of all export formats."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blockdraft.arrays import Array, to_bfloat16
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.config import CONFIDENCE, DrafterConfig
from blockdraft.drafters.selector import PROJECTION, Codebooks
from blockdraft.errors import BlockdraftError
from blockdraft.models.identity import Tables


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


def check_exportable(checkpoint: DrafterCheckpoint) -> None:
    if not (design := checkpoint.config.design).is_portable:
        raise BlockdraftError(
            f"{checkpoint.name} is a {design.name} drafter, which no other engine runs; "
            "train one with --arch dflash2 or --arch dspark to export it"
        )
    if checkpoint.config.decoder.is_gemma:
        raise BlockdraftError(
            f"{checkpoint.name} has Gemma 4's layers, which no export holds; use it as it is"
        )


def expand(checkpoint: DrafterCheckpoint, target: Tables) -> Expanded:
    config, stored = checkpoint.config, checkpoint.tensors
    tensors = {name: stored[name] for name in stored.shapes if name not in CONFIDENCE}
    in_doubt = len(checkpoint.embedding_scales(target.identity)) > 1  # The export leaves it so.
    own: dict[str, Any] = checkpoint.fields.section("dflash_config") | {
        "selector_generator_size": None,
        "causal": checkpoint.fields.values.get("is_causal"),  # vLLM's name.
        "block_size": config.block_size,
        "mask_token_id": config.mask_token,
        "target_layer_ids": list(config.taps),
        "input_embedding_scale": None if in_doubt else config.embedding_scale,
        "output_multiplier": config.logit_scale,
        "final_logit_softcapping": config.soft_cap,
    }
    if convolution := config.convolution:
        own |= {"conv_kernel_size": convolution.taps, "conv_group_size": convolution.group}
    selector = config.selector
    if selector and selector.gated:
        own |= {"selector_rank": selector.rank, "selector_top_k": selector.top_k}
    if selector and selector.generator_size:
        codebooks, tokens = Codebooks(checkpoint, target), np.arange(target.identity.vocab_size)
        kept = [name for name in tensors if name == PROJECTION or selector.module not in name]
        tensors = {name: tensors[name] for name in kept}
        rows = codebooks.predecessors, codebooks.successors
        for name, derive in zip(selector.codebooks, rows, strict=True):
            tensors[name] = to_bfloat16(Codebooks.table(derive, tokens))
    if config.arch == "dspark":
        own |= {
            "sample_from_anchor": config.from_anchor,
            "markov_rank": selector.rank if selector else 0,
            "markov_head_type": "vanilla",
            "enable_confidence_head": False,
            "confidence_head_with_markov": False,
        }
    elif config.from_anchor:
        own["sample_from_anchor"] = True
    own = {key: value for key, value in own.items() if value is not None}

    # Runtimes differ in where they look for the block size, and none needs the remote code.
    config_file = {
        key: value for key, value in checkpoint.fields.values.items() if key != "auto_map"
    }
    config_file |= {
        "block_size": config.block_size,
        "num_target_layers": target.identity.layers,
        "dflash_config": own,
    }
    if config.arch == "dspark":  # Its authors keep these at the top level.
        config_file |= own | {"architectures": [config.design.architectures[0]]}
    return Expanded(config, config_file, tensors)

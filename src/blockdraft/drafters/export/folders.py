"""The two safetensors layouts: the authors' and that of the speculators library."""

from pathlib import Path
from typing import Any

from blockdraft.drafters import speculators
from blockdraft.drafters.checkpoint import save_drafter
from blockdraft.drafters.config import OWN_EMBEDDING, OWN_HEAD
from blockdraft.drafters.export.expanded import Expanded
from blockdraft.models.identity import Identity


def write_zlab(drafter: Expanded, side: dict[str, Any], path: Path) -> None:
    own = {f"a drafter's own {name}": name in drafter.tensors for name in (OWN_HEAD, OWN_EMBEDDING)}
    own["sample_from_anchor"] = drafter.config.from_anchor and drafter.config.arch != "dspark"
    drafter.refuse("zlab", dict(own))
    save_drafter(path, drafter.config_file, drafter.tensors, side)


def write_speculators(
    drafter: Expanded, side: dict[str, Any], target: Identity, path: Path
) -> None:
    config = drafter.config
    layers = zip(config.causal, config.decoder.windows, strict=True)
    drafter.refuse(
        "speculators",
        {
            "input_embedding_scale": config.embedding_scale != 1,
            "output_multiplier": config.logit_scale != 1,
            "final_logit_softcapping": config.soft_cap,
            "a tap on the last layer": target.layers - 1 in config.taps,
            "causal and bidirectional layers together": len(set(config.causal)) > 1,
            "causal full attention": any(causal and not window for causal, window in layers),
        },
    )
    config_file = speculators.from_authors(drafter.config_file, target.name, any(config.causal))
    if OWN_HEAD in drafter.tensors:
        config_file["draft_vocab_size"] = len(drafter.tensors[OWN_HEAD])
    save_drafter(path, config_file, drafter.tensors, side)

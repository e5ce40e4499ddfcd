"""What a file in `families/` declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from blockdraft.formats.fields import Fields
from blockdraft.models.spec import ModelSpec

EXPERT_KEYS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
SIGMOID_EXPERT_KEYS = EXPERT_KEYS | {
    "expert_gating_func": "expert_gating_func",
    "routed_scaling_factor": "expert_weights_scale",
}
# These split a head among the axes of an image. In text, all axes have one position.
AXES_KEYS = {"mrope_section": "rope.dimension_sections", "mrope_order": "rope.section_order"}


def sizes(
    vocabulary: int, width: int, mlp: int, layers: int, heads: int, context: int
) -> dict[str, Any]:
    """The defaults that every family has."""
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
    }


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp's converter writes a family."""

    architecture: str
    interleaved: bool = False  # Whether it reorders each head's query and key rows.
    # The settings that only this family has: each one's name in a config, and in a file.
    keys: Mapping[str, str] = field(default_factory=dict)
    # The flags of a config that a file shows only by having a tensor, and that tensor.
    flags: Mapping[str, str] = field(default_factory=dict)
    # What a file leaves unsaid, given the config that it does give.
    implied: Callable[[Fields], Mapping[str, Any]] = lambda config: {}
    names: Mapping[str, str] = field(default_factory=dict)  # Of tensors, in place of the usual.


@dataclass(frozen=True)
class Family:
    model_type: str
    describe: Callable[[Fields], ModelSpec]
    # transformers' values for what a config.json leaves out, as a multimodal model's often does.
    defaults: Mapping[str, Any]
    gguf: Gguf | None = None  # None if its files go by another family's name.
    varies_by_layer: bool = False  # Whether it reads a per_layer_config.

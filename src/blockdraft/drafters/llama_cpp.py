"""A drafter in GGUF, as llama.cpp lays it out, read as if it were the DFlash authors' folder."""

from typing import Any

import numpy as np

from blockdraft.arrays import Array
from blockdraft.drafters.config import CONFIDENCE, OWN_EMBEDDING, OWN_HEAD
from blockdraft.drafters.designs import DESIGNS
from blockdraft.errors import BlockdraftError
from blockdraft.formats.fields import Fields
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.formats.weights import Checkpoint, Weight
from blockdraft.models.family import Gguf
from blockdraft.models.sources.gguf_config import read_config

ARCHITECTURE = "dflash"
_NAMES = {
    "hidden_norm.weight": "enc.output_norm.weight",
    "norm.weight": "output_norm.weight",
    OWN_EMBEDDING: "token_embd.weight",
    OWN_HEAD: "output.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
    "markov_head.markov_w1.weight": "markov_w1.weight",
    "markov_head.markov_w2.weight": "markov_w2.weight",
    **dict(zip(CONFIDENCE, ("conf_proj.weight", "conf_proj.bias"), strict=True)),
}
_LAYER_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    **{f"self_attn.{x}_proj.weight": f"attn_{x}.weight" for x in "qkv"},
    **{f"self_attn.{x}_norm.weight": f"attn_{x}_norm.weight" for x in "qk"},
    **{f"mlp.{x}_proj.weight": f"ffn_{x}.weight" for x in ("gate", "up", "down")},
    "self_attn.o_proj.bias": "attn_output.bias",
    **{f"self_attn.{x}_proj.bias": f"attn_{x}.bias" for x in "qkv"},
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
}
# Each setting's name in a dflash_config, and in a file.
_SAME = (
    *("block_size", "sample_from_anchor", "final_logit_softcapping"),
    *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
)
_OWN_KEYS = {"input_embedding_scale": "embedding_scale", "output_multiplier": "logit_scale"}
_OWN_KEYS |= {key: key for key in _SAME}
_OTHER_KEYS = {
    "tapped_layers": "target_layers",
    "enable_confidence_head": "has_confidence_head",
    "mrope_section": "rope.dimension_sections",  # Text turns all of its sections alike.
}
_DECODER = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "attention_bias", "rms_norm_eps"),
    *("max_position_embeddings", "rope_theta", "partial_rotary_factor"),
    *("sliding_window", "layer_types", "is_causal"),
)
_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow", "truncate", "mscale_all_dim")


def stored_names(layers: int) -> dict[str, str]:
    """What a file calls the tensors whose names differ."""
    return _NAMES | {
        f"layers.{layer}.{name}": f"blk.{layer}.{stored}"
        for layer in range(layers)
        for name, stored in _LAYER_NAMES.items()
    }


def to_authors(file: GgufFile) -> Fields:
    if (found := file.metadata.get("general.architecture")) != ARCHITECTURE:
        raise BlockdraftError(
            f"{file.source} has the architecture {found!r:.40}, and a drafter has "
            f"{ARCHITECTURE!r}; give a DFlash or DSpark drafter's GGUF"
        )
    config = read_config(file, "qwen3", Gguf(ARCHITECTURE, keys=_OWN_KEYS | _OTHER_KEYS))
    metadata = Fields(file.metadata, file.source)
    if not isinstance(tokens := metadata.values.get("tokenizer.ggml.tokens"), list):
        raise metadata.error("tokenizer.ggml.tokens", "the target's vocabulary")
    if 0 in (layers := config.integers("tapped_layers")):
        raise config.error("tapped_layers", "layer outputs, which start at 1")

    own = _some(config, *_OWN_KEYS) | {
        "target_layer_ids": [layer - 1 for layer in layers],
        "mask_token_id": metadata.integer("tokenizer.ggml.mask_token_id", minimum=0),
    }
    arch = "dflash2" if "selector_rank" in own else "dflash"
    if markov := file.shapes.get("markov_w1.weight"):
        arch, own["markov_rank"] = "dspark", markov[-1]
    scaling = config.section("rope_scaling")
    values = _some(config, *_DECODER) | {
        "architectures": [DESIGNS[arch].architectures[0]],
        "vocab_size": len(tokens),
        "use_sliding_window": "sliding_window" in config,
        "rope_scaling": scaling | _some(config, *_YARN) if scaling else None,
        "dflash_config": own,
    }
    return Fields(values, file.source)


def _some(config: Fields, *keys: str) -> dict[str, Any]:
    return {key: config.values[key] for key in keys if key in config}


class GgufTensors(Checkpoint):
    def __init__(self, file: GgufFile, layers: int) -> None:
        self.source, self.files, self._file = file.source, file.files, file
        self._stored_names = stored_names(layers)
        names = {stored: name for name, stored in self._stored_names.items()}
        self.shapes = {names.get(stored, stored): shape for stored, shape in file.shapes.items()}

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def format_of(self, name: str) -> str:
        return self._file.types[self.stored_name(name)]

    def weight(self, name: str) -> Weight:
        data = self._file.raw(self.stored_name(name))
        return Weight(self.format_of(name), data.reshape(-1, data.shape[-1]), self.shapes[name][-1])

    def __getitem__(self, name: str) -> Array:
        if name != "d2t":
            return self.weight(name).values().reshape(self.shapes[name])
        tokens = self._file.raw(name).view("i8" if self.format_of(name) == "I64" else "i4").ravel()
        offsets: Array = tokens - np.arange(len(tokens))  # As the other layouts hold them.
        return offsets

"""The GGUF file that llama.cpp loads as a DFlash drafter."""

import json
import logging
import math
from pathlib import Path

import gguf
import numpy as np
import tokenizers

from blockdraft.arrays import to_bfloat16, to_float32
from blockdraft.drafters.config import OWN_HEAD
from blockdraft.drafters.export.expanded import Expanded
from blockdraft.drafters.llama_cpp import ARCHITECTURE, stored_names
from blockdraft.models.identity import Identity
from blockdraft.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


def write_gguf(
    drafter: Expanded, identity: Identity, tokenizer: Tokenizer, has_mrope: bool, path: Path
) -> None:
    config, decoder = drafter.config, drafter.config.decoder
    byte_level = isinstance(tokenizer.inner.decoder, tokenizers.decoders.ByteLevel)
    markov = config.selector and not config.selector.gated
    drafter.refuse(
        "gguf",
        {
            "sample_from_anchor without a Markov head": config.from_anchor and not markov,
            "attention_bias": decoder.attention_bias,
            "a tap on the last layer": identity.layers - 1 in config.taps,
            "causal and bidirectional layers together": len(set(config.causal)) > 1,
            "different windows": len(set(decoder.windows) - {0}) > 1,
            f"a drafter's own {OWN_HEAD}": OWN_HEAD in drafter.tensors,
            f"{decoder.rotary.kind} rotary scaling": decoder.rotary.kind != "default",
            "a tokenizer other than byte-level BPE": not byte_level,
        },
    )
    writer = gguf.GGUFWriter(path, ARCHITECTURE)
    _add_settings(writer, drafter, identity.max_positions)
    if has_mrope:
        writer.add_rope_dimension_sections([decoder.head_dim // 2, 0, 0, 0])
    add_tokenizer(writer, tokenizer, decoder.vocab_size)
    writer.add_mask_token_id(config.mask_token)
    names = stored_names(decoder.layers)
    for name, tensor in drafter.tensors.items():
        floats = np.ascontiguousarray(to_float32(tensor))
        if floats.ndim == 2:  # Not float16, in which the features of a first token overflow.
            kind = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(names.get(name, name), to_bfloat16(floats), raw_dtype=kind)
        else:
            writer.add_tensor(names.get(name, name), floats)
    finish(writer)


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer, vocab_size: int) -> None:
    inner, added = tokenizer.inner, set(tokenizer.added_tokens)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([inner.id_to_token(i) or f"[PAD{i}]" for i in range(vocab_size)])
    writer.add_token_types(
        [kinds.CONTROL if i in added else kinds.NORMAL for i in range(vocab_size)]
    )
    merges = json.loads(inner.to_str())["model"].get("merges", [])
    writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in merges])


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, drafter: Expanded, max_positions: int) -> None:
    config, decoder = drafter.config, drafter.config.decoder
    writer.add_block_count(decoder.layers)
    writer.add_context_length(max_positions)
    writer.add_embedding_length(decoder.hidden_size)
    writer.add_feed_forward_length(decoder.mlp_size)
    writer.add_head_count(decoder.heads)
    writer.add_head_count_kv(decoder.kv_heads)
    writer.add_key_length(decoder.head_dim)
    writer.add_value_length(decoder.head_dim)
    writer.add_layer_norm_rms_eps(decoder.eps)
    writer.add_rope_freq_base(decoder.rotary.base)
    writer.add_causal_attention(config.causal[0])
    if any(decoder.windows):
        writer.add_sliding_window(max(decoder.windows))
        writer.add_sliding_window_pattern([window > 0 for window in decoder.windows])
    if "input_embedding_scale" in drafter.config_file["dflash_config"]:
        writer.add_embedding_scale(config.embedding_scale)
    if config.logit_scale != 1:
        writer.add_logit_scale(config.logit_scale)
    if config.soft_cap:
        writer.add_final_logit_softcapping(config.soft_cap)

    # The gguf package has no names for these yet. Layers count from the embedding.
    writer.add_array(f"{ARCHITECTURE}.target_layers", [tap + 1 for tap in config.taps])
    sizes = {"block_size": config.block_size}
    if (convolution := config.convolution) and (selector := config.selector):
        sizes |= {
            "conv_kernel_size": convolution.taps,
            "conv_group_size": convolution.group,
            "selector_rank": selector.rank,
            "selector_top_k": _shortlist(selector.top_k, decoder.hidden_size),
        }
    elif config.selector:
        writer.add_bool(f"{ARCHITECTURE}.sample_from_anchor", config.from_anchor)
        writer.add_bool(f"{ARCHITECTURE}.has_confidence_head", False)
    for key, size in sizes.items():
        writer.add_uint32(f"{ARCHITECTURE}.{key}", size)


def _shortlist(top_k: int, hidden_size: int) -> int:
    """llama.cpp passes k candidates and their k * k scores in one hidden state."""
    fitting = (math.isqrt(4 * hidden_size + 1) - 1) // 2
    if fitting < top_k:
        logger.warning(
            "llama.cpp has room for a selector_top_k of %d, not %d, and will guess a little worse",
            *(fitting, top_k),
        )
    return min(top_k, fitting)

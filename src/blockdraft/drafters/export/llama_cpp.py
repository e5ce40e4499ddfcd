"""The GGUF file that llama.cpp loads as a DFlash drafter."""

import json
import logging
import math
from pathlib import Path

import gguf
import numpy as np
import tokenizers

from blockdraft.arrays import to_bfloat16, to_float32
from blockdraft.drafters.checkpoint import OWN_EMBEDDING, OWN_HEAD
from blockdraft.drafters.export.expanded import Expanded
from blockdraft.models.identity import Identity
from blockdraft.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_ARCHITECTURE = "dflash"
_NAMES = {
    "hidden_norm.weight": "enc.output_norm.weight",
    "norm.weight": "output_norm.weight",
    "fc.weight": "fc.weight",
    OWN_EMBEDDING: "token_embd.weight",
    "candidate_selector.predecessor_codebook": "selector_predecessor.weight",
    "candidate_selector.successor_codebook": "selector_successor.weight",
    "candidate_selector.hidden_projection.weight": "selector_hidden.weight",
    "markov_head.markov_w1.weight": "markov_w1.weight",
    "markov_head.markov_w2.weight": "markov_w2.weight",
}
_LAYER_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "ffn_norm.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    **{f"self_attn.{x}_proj.weight": f"attn_{x}.weight" for x in "qkv"},
    **{f"self_attn.{x}_norm.weight": f"attn_{x}_norm.weight" for x in "qk"},
    **{f"mlp.{x}_proj.weight": f"ffn_{x}.weight" for x in ("gate", "up", "down")},
    "attention_conv.base_kernel": "attn_conv_base",
    "attention_conv.kernel_projection.weight": "attn_conv_proj.weight",
    "mlp_conv.base_kernel": "ffn_conv_base",
    "mlp_conv.kernel_projection.weight": "ffn_conv_proj.weight",
}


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
    writer = gguf.GGUFWriter(path, _ARCHITECTURE)
    _add_settings(writer, drafter, identity.max_positions)
    if has_mrope:
        writer.add_rope_dimension_sections([decoder.head_dim // 2, 0, 0, 0])
    add_tokenizer(writer, tokenizer, decoder.vocab_size)
    writer.add_mask_token_id(config.mask_token)
    for name, tensor in drafter.tensors.items():
        floats = np.ascontiguousarray(to_float32(tensor))
        if floats.ndim == 2:  # Not float16, in which the features of a first token overflow.
            kind = gguf.GGMLQuantizationType.BF16
            writer.add_tensor(_renamed(name), to_bfloat16(floats), raw_dtype=kind)
        else:
            writer.add_tensor(_renamed(name), floats)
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
    if config.embedding_scale != 1:
        writer.add_embedding_scale(config.embedding_scale)
    if config.logit_scale != 1:
        writer.add_logit_scale(config.logit_scale)
    if config.soft_cap:
        writer.add_final_logit_softcapping(config.soft_cap)

    # The gguf package has no names for these yet. Layers count from the embedding.
    writer.add_array(f"{_ARCHITECTURE}.target_layers", [tap + 1 for tap in config.taps])
    sizes = {"block_size": config.block_size}
    if (convolution := config.convolution) and (selector := config.selector):
        sizes |= {
            "conv_kernel_size": convolution.taps,
            "conv_group_size": convolution.group,
            "selector_rank": selector.rank,
            "selector_top_k": _shortlist(selector.top_k, decoder.hidden_size),
        }
    elif config.selector:
        writer.add_bool(f"{_ARCHITECTURE}.sample_from_anchor", config.from_anchor)
        writer.add_bool(f"{_ARCHITECTURE}.has_confidence_head", False)
    for key, size in sizes.items():
        writer.add_uint32(f"{_ARCHITECTURE}.{key}", size)


def _shortlist(top_k: int, hidden_size: int) -> int:
    """llama.cpp passes k candidates and their k * k scores in one hidden state."""
    fitting = (math.isqrt(4 * hidden_size + 1) - 1) // 2
    if fitting < top_k:
        logger.warning(
            "llama.cpp has room for a selector_top_k of %d, not %d, and will guess a little worse",
            *(fitting, top_k),
        )
    return min(top_k, fitting)


def _renamed(name: str) -> str:
    if name in _NAMES:
        return _NAMES[name]
    _, layer, rest = name.split(".", 2)
    return f"blk.{layer}.{_LAYER_NAMES[rest]}"

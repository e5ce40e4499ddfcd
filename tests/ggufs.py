"""Random GGUF blocks, and models written as llama.cpp's converter writes them."""

import itertools
import json
import math

import gguf
import numpy as np
import tiny
from transformers import AutoModelForCausalLM, AutoTokenizer

from blockdraft.api.loading import DEFAULT_MODEL
from blockdraft.formats.hub import locate

# Where each type keeps its float16 numbers.
_HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": (), "IQ1_M": ()},
}
QUANTIZED_TYPES = tuple(_HALVES)


def random_blocks(name, shape, seed=0):
    """Any bytes, but for finite scales. The first two rows have the extreme codes."""
    random, kind = np.random.default_rng(seed), gguf.GGMLQuantizationType[name]
    size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(shape[0], shape[1] // size, block_bytes), dtype=np.uint8)
    blocks[0], blocks[1] = 255, 0x80 if name == "Q8_0" else 0
    for offset in _HALVES[name]:
        halves = np.float16(random.normal(size=(*blocks.shape[:2], 1)) * 0.01)
        halves[2:3, 0] *= offset not in (0, 80)  # A scale of zero leaves only the bias.
        blocks[..., offset : offset + 2] = halves.view(np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = random.integers(118, 124, size=blocks.shape[:2])
    if name == "IQ1_M":  # The top four bits of its float16.
        blocks[..., -1] = blocks[..., -1] & 0x8F | 0x10
    return blocks.reshape(shape[0], -1)


def random_matrix(name, shape, seed=0):
    """A type and its bytes, for weights of an ordinary size."""
    kind, data = (
        gguf.GGMLQuantizationType[name],
        random_blocks(name, (shape[0] + 3, shape[1]), seed)[3:],
    )
    shrink = 0.06 / gguf.dequantize(data, kind).std()
    blocks = data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    for offset in _HALVES[name]:
        blocks[:, offset : offset + 2].view(np.float16)[:] *= shrink
    return kind, data


def settings_of(config):
    """What every architecture has, without its name in front."""
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }


def tensors_of(made, architecture="llama"):
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.TensorNameMap(kind, made.config.num_hidden_layers), {}
    interleaved = architecture in ("llama", "smollm3", "granite", "mistral3")
    for name, parameter in made.named_parameters():
        array = parameter.detach().float().numpy()
        if interleaved and name.split(".")[-2] in ("q_proj", "k_proj"):
            halves = array.reshape(-1, 2, made.config.head_dim // 2, math.prod(array.shape[1:]))
            array = halves.swapaxes(1, 2).reshape(array.shape)
        if architecture.startswith("gemma") and "norm" in name:
            array = array + 1
        tensors[names.get_name(name, (".weight", ".bias"))] = array
    return tensors


def vocabulary_of(tokenizer, size, pre="gpt-2"):
    """A byte-level tokenizer. One without merges gets one, since every real file has some."""
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    if not merges:
        merges, tokens = [["Ā", "Ā"]], [*tokens, "ĀĀ"]
    added = tokenizer.added_tokens_decoder
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in added else 1 for token in range(size)],
        "tokenizer.ggml.merges": [*map(" ".join, merges)],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def save_gguf(path, made, architecture="llama", *, types=(), settings=(), metadata=(), tensors=()):
    """A whole model with its tokenizer. In the three dictionaries, None leaves an item out.

    Random matrices of `types`, in turn, replace the model's. A tensor is an array, or a type and
    its bytes.
    """
    own = settings_of(made.config) | dict(settings)
    values = {f"{architecture}.{key}": value for key, value in own.items()}
    values |= vocabulary_of(tiny.tokenizer(), tiny.VOCAB) | dict(metadata)
    stored = tensors_of(made, architecture)
    matrices = [name for name, array in stored.items() if array.ndim == 2]
    for seed, (name, kind) in enumerate(zip(matrices, itertools.cycle(types))):
        stored[name] = random_matrix(kind, stored[name].shape, seed)
    return write_gguf(path, architecture, values, stored | dict(tensors))


def write_gguf(path, architecture, values, tensors):
    writer = gguf.GGUFWriter(path, values.get("general.architecture", architecture))
    for key, value in values.items():
        if value is not None and key != "general.architecture":
            kind = gguf.GGUFValueType.get_type(value)
            if type(value) is int and value >= 0:  # llama.cpp takes no signed size.
                kind = gguf.GGUFValueType["UINT64" if value >= 2**31 else "UINT32"]
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        if tensor is not None:
            kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_smollm2(path, type_name):
    """The real default model, with every matrix in one type."""
    folder, kind = locate(DEFAULT_MODEL), gguf.GGMLQuantizationType[type_name]
    made = AutoModelForCausalLM.from_pretrained(folder)
    tensors = {
        name: (kind, gguf.quantize(x, kind)) for name, x in tensors_of(made).items() if x.ndim == 2
    }
    vocabulary = vocabulary_of(
        AutoTokenizer.from_pretrained(folder), made.config.vocab_size, "smollm"
    )
    return save_gguf(path, made, metadata=vocabulary, tensors=tensors)

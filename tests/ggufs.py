"""Random GGUF blocks, and tiny models written as llama.cpp's converter writes them."""

import gguf
import numpy as np

# Where each type keeps its float16 numbers.
_HALVES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **{"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,), "MXFP4": ()},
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
    return blocks.reshape(shape[0], -1)

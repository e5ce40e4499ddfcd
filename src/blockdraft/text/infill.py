"""Fill in the middle: a prompt that makes a code model write what goes between two texts."""

import tokenizers

from blockdraft.errors import BlockdraftError

# What comes before the prefix, before the suffix, and before the answer.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma, Phi-4.
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3.
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder.
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek.
)


def infill_prompt(inner: tokenizers.Tokenizer, prefix: str, suffix: str) -> str:
    for first, second, third in _MARKERS:
        if None not in map(inner.token_to_id, (first, second, third)):
            return first + prefix + second + suffix + third
    if None not in map(inner.token_to_id, ("[SUFFIX]", "[PREFIX]")):  # Codestral.
        return f"[SUFFIX]{suffix}[PREFIX]{prefix}"
    raise BlockdraftError("this model has no fill-in-the-middle tokens; drop the suffix")

"""Refusing text that cannot fit a context before tokenising it, which takes 300 times its size."""

import tokenizers

from blockdraft.errors import ContextLengthError

_CHUNK = 16_384  # Characters.
_TOKENS_PER_CUT = 32  # More than a cut inside a word or a marker can add.


def refuse_if_far_too_long(inner: tokenizers.Tokenizer, text: str, limit: int | None) -> None:
    if limit is None or len(text.encode()) < limit + _CHUNK:
        return
    count = len(text.split(maxsplit=2 * limit)) // 2  # No vocabulary averages two words a token.
    counted = 0
    for start in range(0, len(text), _CHUNK):
        if max(count, counted) >= limit:
            raise ContextLengthError(None, limit)
        (chunk,) = inner.encode_batch_fast([text[start : start + _CHUNK]], add_special_tokens=False)
        counted += len(chunk) - _TOKENS_PER_CUT

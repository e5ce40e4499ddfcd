"""Refusing text that cannot fit a context before tokenising it, which takes 300 times its size."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from blockdraft.errors import ContextLengthError
from blockdraft.text.template import Messages

_CHUNK = 16_384  # Characters.
_TOKENS_PER_CUT = 32  # More than a cut inside a word or a marker can add.
_MOST_SHRINKING = 4  # A template may write tools and calls more briefly than they were given.


def refuse_long_conversation(
    inner: tokenizers.Tokenizer, messages: Messages, variables: Mapping[str, Any], limit: int | None
) -> None:
    """Checked before the template renders it, which would take seconds."""
    if limit is None:
        return
    texts = [
        text
        for message in messages
        if (text := message["content"].strip())
        # A template may leave out earlier thoughts.
        and not (message["role"] == "assistant" and ("</think>" in text or "channel|>" in text))
    ]
    refuse_if_far_too_long(inner, "\n".join(texts).encode(errors="replace").decode(), limit)
    structures = [variables.get("tools"), *(message.get("tool_calls") for message in messages)]
    try:
        refuse_if_far_too_long(inner, repr([*filter(None, structures)]), _MOST_SHRINKING * limit)
    except ContextLengthError:
        raise ContextLengthError(None, limit) from None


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

"""Where a tokenizer comes from: a model's folder, a GGUF file, or transformers."""

from collections.abc import Mapping
from typing import NamedTuple

import tokenizers

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # How SentencePiece writes one.


class Parts(NamedTuple):
    """What every source gives."""

    inner: tokenizers.Tokenizer
    named_tokens: Mapping[str, str]  # Such as "bos_token", which templates read.
    templates: Mapping[str, str]  # By name: "default", and perhaps "tool_use".
    end_tokens: frozenset[int] = frozenset()  # Beside "eos_token".
    start_token: int | None = None  # Opens a conversation, whether or not its template writes it.
    lacks_template: bool = False  # It is a chat model, so a prompt as plain text would be wrong.


def sentencepiece_decoder(*, strips_prefix: bool) -> tokenizers.decoders.Decoder:
    decoders = tokenizers.decoders
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * strips_prefix)

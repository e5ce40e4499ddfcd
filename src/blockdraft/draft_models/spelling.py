"""Bytes from the middle of a text as one tokenizer's tokens, and back."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache

from blockdraft.engine.propose.sources.base import Gram
from blockdraft.text.tokenizer import Tokenizer

_PARTS = re.compile("([\udc80-\udcff]+)")  # Of characters, as `surrogateescape` shows them.
_REMEMBERED = 1 << 14
_COMPARED_TOKENS = 2048


class Spelling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._inner = tokenizer.inner
        self.piece = cache(tokenizer.token_bytes)
        self.following = lru_cache(_REMEMBERED)(self._following)
        names = (*map(chr, range(0x80, 0x144)), *(f"<0x{x:02X}>" for x in range(0x80, 0x100)))
        known = (x for x in map(self._inner.token_to_id, names) if x is not None)
        self._high_bytes = {self.piece(x)[0]: x for x in known if len(self.piece(x)) == 1}
        # SentencePiece puts a space before a text. A line break takes it, and joins nothing.
        self._lead = "" if self.text(self._encode("a")) == b"a" else "\n"
        self._lead_tokens = len(self._encode(self._lead))

    def text(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def tokens(self, text: bytes) -> Gram:
        """The text may begin or end inside a character."""
        tokens: list[int] = []
        for place, part in enumerate(_PARTS.split(text.decode(errors="surrogateescape"))):
            if place % 2:
                tokens += self._fragments(part.encode(errors="surrogateescape"))
            elif part:
                tokens += self._encode(self._lead + part)[self._lead_tokens :]
        return tuple(tokens)

    def unfinished(self, text: bytes) -> Gram:
        """The tokens of a text that goes on. Its last line break may be split off by a word."""
        if text.endswith(b"\n") and self.text(tokens := self.tokens(text + b"x")[:-1]) == text:
            return tokens
        return self.tokens(text)

    def _following(self, previous: int | None, text: bytes) -> int | None:
        """The first token of a text after `previous`, or None if it would have changed that."""
        if previous is None:
            return next(iter(self.tokens(text)), None)
        before = self.piece(previous)
        if self.tokens(before) != (previous,):  # Alone, it shows nothing of where tokens end.
            return self._following(None, text)
        tokens = self.tokens(before + text)
        return tokens[1] if len(tokens) > 1 and tokens[0] == previous else None

    def _encode(self, text: str) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def _fragments(self, text: bytes) -> Iterator[int]:
        """A token for each of some bytes that are no whole characters."""
        return (self._high_bytes[byte] for byte in text if byte in self._high_bytes)


def share_ids(one: Tokenizer, other: Tokenizer) -> bool:
    """Whether their ordinary tokens are the same. Relatives often differ in those that they add."""
    sizes = sorted(x.inner.get_vocab_size() for x in (one, other))
    added = {*one.added_tokens, *other.added_tokens}
    sample = set(range(0, sizes[0], -(-sizes[0] // _COMPARED_TOKENS))) - added
    same = all(one.inner.id_to_token(x) == other.inner.id_to_token(x) for x in sample)
    return same and sizes[1] - sizes[0] <= len(added)

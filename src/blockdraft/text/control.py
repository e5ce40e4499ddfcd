"""Keeping text in messages from becoming the tokens that give a conversation its structure.

Where a message spells a control token, a run of random digits is put into the spelling before the
template sees it. The tokenizer takes the digits out again just after it has looked for such
tokens, so the spelling is cut up like any other text.
"""

import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers

from blockdraft.text.template import Message

BREAK = f"{secrets.randbelow(10**20):020}"
# Many tokenizers do not flag all their markup as special. Unlike <code>, it has a telltale form.
_MARKUP = re.compile(r"<.*([|\uff5c_]|think).*>|\[/?[A-Z_]+\]")


class ControlTokens:
    def __init__(self, inner: tokenizers.Tokenizer, sample: str) -> None:
        """`sample` is a rendered conversation, which shows what marks a turn."""
        self._inner = inner
        added = inner.get_added_tokens_decoder()
        texts = {
            token_id: text
            for token_id, token in added.items()
            if len(text := token.content) > 1
            and not text.isspace()
            and (token.special or _MARKUP.fullmatch(text) or (text[0] in "<[" and text in sample))
        }
        self.ids = frozenset(texts)
        turns = {i: x for i, x in texts.items() if x in sample and "think" not in x.lower()}
        self.turn_markers = frozenset(turns)
        self._any, self._turns = _spellings(texts.values()), _spellings(turns.values())

    def escape(self, value: Any) -> Any:
        """A copy in which no string spells a control token."""
        if isinstance(value, str):
            return self._any.sub(BREAK, value)
        if isinstance(value, Mapping):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list | tuple) else value

    def escape_message(self, message: Message) -> Message:
        """The system and the assistant may write markup such as <think>, but not begin a turn."""
        if message["role"] not in ("system", "assistant"):
            return dict(self.escape(message))
        own = self._turns.sub(BREAK, message["content"])
        return {**self.escape({**message, "content": ""}), "content": own}

    @cached_property
    def unescaping(self) -> tokenizers.Tokenizer:
        """The tokenizer for text with breaks in it. It shares the vocabulary's memory."""
        inner = self._inner
        copy = tokenizers.Tokenizer(inner.model)
        copy.pre_tokenizer, copy.post_processor = inner.pre_tokenizer, inner.post_processor
        steps = [normalizers.Replace(BREAK, ""), inner.normalizer]
        copy.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        added = sorted(inner.get_added_tokens_decoder().items())
        copy.add_tokens([_before_normalising(token) for _, token in added])
        return copy


def _spellings(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the place after the first character of each, also where they overlap."""
    places = [f"(?<={first})(?={rest})" for first, rest in _branches(texts)]
    return re.compile("|".join(places) or "(?!)")


def _branches(texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A trie as regular expressions: each first character, and what may follow it.

    A flat list of hundreds of tokens would take seconds on a long text, and block all threads.
    """
    for first, group in groupby(sorted(texts), lambda text: text[0]):
        rests = [text[1:] for text in group]
        rest = "" if "" in rests else "|".join(map("".join, _branches(rests)))
        yield re.escape(first), f"(?:{rest})" if len(rests) > 1 else rest


def _before_normalising(token: AddedToken) -> AddedToken:
    options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip")}
    return AddedToken(token.content, normalized=False, special=token.special, **options)

"""A model's tokenizer and chat template.

These load through `tokenizers` and Jinja, because importing transformers takes longer than
loading a small model and answering with it.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from blockdraft.errors import BlockdraftError
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.text.sources import Parts
from blockdraft.text.sources.folder import adopt, read_folder
from blockdraft.text.sources.gguf import read_gguf
from blockdraft.text.template import ChatTemplate, Messages, check_messages

Prompt = str | Messages

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, parts: Parts) -> None:
        self.inner, self._special_tokens, self._templates, self._end_tokens = parts
        self.inner.no_truncation()
        self.inner.no_padding()
        texts = [*self._templates.values(), *self._special_tokens.values()]
        if not all(isinstance(text, str) and _is_unicode(text) for text in texts):
            raise BlockdraftError("the chat template is not valid Unicode text; restore it")
        self.template_source = self._templates.get("default", "")

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        return cls(read_folder(folder))

    @classmethod
    def from_gguf(cls, file: GgufFile) -> "Tokenizer":
        return cls(read_gguf(file))

    @classmethod
    def adopt(cls, tokenizer: Any) -> "Tokenizer":
        """Copy a transformers tokenizer."""
        return cls(adopt(tokenizer))

    @cached_property
    def template(self) -> ChatTemplate | None:
        source = self.template_source
        return ChatTemplate(source, self._special_tokens) if source else None

    @property
    def template_digest(self) -> str:
        return hashlib.sha256(self.template_source.encode()).hexdigest()[:16]

    @property
    def has_thinking_switch(self) -> bool:
        return "enable_thinking" in self.template_source

    @property
    def eos_tokens(self) -> frozenset[int]:
        token = self.inner.token_to_id(self._special_tokens.get("eos_token", ""))
        return self._end_tokens | (set() if token is None else {token})

    @property
    def added_tokens(self) -> list[int]:
        return sorted(self.inner.get_added_tokens_decoder())

    def encode(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        thinking: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """A string is one user turn, unless it is `raw` or the model has no chat template."""
        met_anyway = thinking is False and "think" not in self.template_source
        if thinking is not None and (raw or not (self.has_thinking_switch or met_anyway)):
            raise BlockdraftError("thinking needs a chat template that can switch it; drop it")
        if tools and (raw or "tools" not in self.template_source):
            raise BlockdraftError("tools need a chat template that lists them; drop them")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (raw and isinstance(prompt, str)):
            check_messages(messages)
        if not raw and self.template:
            switch = {} if thinking is None else {"enable_thinking": thinking}
            return self.encode_text(self.template.render(messages, tools=tools, **switch))
        if [message["role"] for message in messages] != ["user"]:
            raise BlockdraftError("without a chat template, a prompt must be a single text")
        text = messages[0]["content"]
        return self.encode_text(text, add_special_tokens=bool(text))

    def encode_text(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        if not _is_unicode(text):
            raise BlockdraftError("the prompt is not valid Unicode; pass it as UTF-8")
        # Unlike `encode`, this lets other threads run.
        return list(self.inner.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        piece: str = self.inner.id_to_token(token) or ""
        byte_level = isinstance(self.inner.decoder, tokenizers.decoders.ByteLevel)
        if byte_level and all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.inner.decode(list(tokens), skip_special_tokens=False))


def _is_unicode(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)

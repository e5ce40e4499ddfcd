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

from blockdraft.errors import BlockdraftError, first_line, require_extra
from blockdraft.formats.fields import Fields
from blockdraft.text.template import ChatTemplate, Messages, check_messages

Prompt = str | Messages

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
        self.inner = inner
        inner.no_truncation()
        inner.no_padding()
        named = {key: value for key, value in config.items() if key.endswith("_token")}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
        self._special_tokens = {key: text for key, text in texts.items() if isinstance(text, str)}
        self.template_source = _default_template(config.get("chat_template"))
        if not all(map(_is_unicode, [self.template_source, *self._special_tokens.values()])):
            raise BlockdraftError("the tokenizer's config is not valid Unicode; restore it")

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        older = any((folder / name).exists() for name in ("tokenizer.model", "merges.txt"))
        try:
            if older and not path.exists():
                require_extra("torch", "converting an older tokenizer", "transformers")
                from transformers import AutoTokenizer

                return cls.adopt(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
            inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The libraries raise nothing narrower.
            raise BlockdraftError(
                f"cannot read {path} ({first_line(error)}); save the model's tokenizer there"
            ) from error
        config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).exists():
                config |= Fields.read(folder / name).values
        if (template := folder / "chat_template.jinja").exists():
            try:
                config["chat_template"] = template.read_text("utf-8")
            except UnicodeDecodeError as error:
                raise BlockdraftError(f"{template} is not UTF-8; save it as that") from error
        return cls(inner, config)

    @classmethod
    def adopt(cls, tokenizer: Any) -> "Tokenizer":
        """Copy a transformers tokenizer."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise BlockdraftError("the tokenizer must be a fast one from transformers")
        inner = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        return cls(inner, tokenizer.special_tokens_map | {"chat_template": tokenizer.chat_template})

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
        return frozenset() if token is None else frozenset([token])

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


def _default_template(source: Any) -> str:
    """A config has one template, or several by name."""
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        source = {str(entry.get("name")): entry.get("template") for entry in source}
    source = source.get("default") if isinstance(source, dict) else source
    if not isinstance(source, str | None):
        raise BlockdraftError("chat_template in the tokenizer's config is not text; restore it")
    return source or ""


def _is_unicode(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)

"""A model's tokenizer and chat template: from prompts to token ids, and back to text."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from blockdraft.errors import BlockdraftError, ContextLengthError
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.text.control import BREAK, ControlTokens
from blockdraft.text.fitting import render_whole
from blockdraft.text.infill import infill_prompt
from blockdraft.text.length import refuse_if_far_too_long, refuse_long_conversation
from blockdraft.text.messages import check_messages, standard_form
from blockdraft.text.sources import SPACE, Parts
from blockdraft.text.sources.folder import adopt, read_folder
from blockdraft.text.sources.gguf import read_gguf
from blockdraft.text.template import ChatTemplate, Messages
from blockdraft.text.variables import template_variables

Prompt = str | Messages

# Byte-level vocabularies write printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    def __init__(self, parts: Parts) -> None:
        self.inner, self._named_tokens, self._templates, self._end_tokens, self._start = parts[:5]
        self.lacks_template = parts.lacks_template
        self.inner.no_truncation()
        self.inner.no_padding()
        texts = [*self._templates.values(), *self._named_tokens.values()]
        if not all(isinstance(text, str) and _is_unicode(text) for text in texts):
            raise BlockdraftError("the chat template is not valid Unicode text; restore it")
        self.template_source = self._templates.get("default", "")

    @classmethod
    def load(cls, folder: Path, template: str | None = None) -> "Tokenizer":
        """Here and below, `template` replaces the model's own chat templates."""
        return cls(read_folder(folder, template))

    @classmethod
    def from_gguf(cls, file: GgufFile, template: str | None = None) -> "Tokenizer":
        return cls(read_gguf(file, template))

    @classmethod
    def adopt(cls, tokenizer: Any, template: str | None = None) -> "Tokenizer":
        """Copy a transformers tokenizer."""
        return cls(adopt(tokenizer, template))

    @cached_property
    def template(self) -> ChatTemplate | None:
        source = self.template_source
        return ChatTemplate(source, self._named_tokens) if source else None

    @cached_property
    def tool_template(self) -> ChatTemplate | None:
        """The template for a prompt with tools."""
        source = self._templates.get("tool_use")
        return ChatTemplate(source, self._named_tokens) if source else self.template

    @property
    def template_digest(self) -> str:
        return hashlib.sha256(self.template_source.encode()).hexdigest()[:16]

    @property
    def has_thinking_switch(self) -> bool:
        return "enable_thinking" in self.template_source

    @property
    def thinks_by_default(self) -> bool | None:
        """None if the template has no switch."""
        if not self.has_thinking_switch:
            return None
        return self.encode("?") == self.encode("?", thinking=True)

    @property
    def eos_token(self) -> int | None:
        """The usual one of `eos_tokens`."""
        token: int | None = self.inner.token_to_id(self._named_tokens.get("eos_token", ""))
        return token

    @property
    def eos_tokens(self) -> frozenset[int]:
        return self._end_tokens | (set() if self.eos_token is None else {self.eos_token})

    @property
    def added_tokens(self) -> list[int]:
        return sorted(self.inner.get_added_tokens_decoder())

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        """The added tokens that `skip_special_tokens` leaves out of a text."""
        return frozenset(i for i, x in self.inner.get_added_tokens_decoder().items() if x.special)

    @property
    def control_tokens(self) -> frozenset[int]:
        """The tokens that the text of a user's or a tool's message never becomes."""
        return self._control.ids

    @property
    def turn_markers(self) -> frozenset[int]:
        """The control tokens that begin and end messages. No message's text becomes these."""
        return self._control.turn_markers

    @cached_property
    def _control(self) -> ControlTokens:
        sample = " ".join(self._named_tokens.get(key, "") for key in ("bos_token", "eos_token"))
        turns = [{"role": role, "content": "?"} for role in ("system", "user", "assistant", "user")]
        for messages in (turns, turns[1:], turns[1:2]):
            with suppress(BlockdraftError):
                if template := self.template:
                    sample += template.render(messages, {"add_generation_prompt": False})
        return ControlTokens(self.inner, sample)

    def encode(
        self,
        prompt: Prompt,
        *,
        raw: bool = False,
        thinking: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        continue_final: bool = False,
        suffix: str | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """A string is one user turn, unless it is `raw` or the model has no chat template.

        With `continue_final`, the answer goes on from the last message. With `suffix`, it fills
        the gap between a raw prompt and that text. A prompt of `limit` tokens is too long.
        """
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if limit is not None and isinstance(prompt, list | tuple) and len(prompt) > limit // 4:
            raise ContextLengthError(None, limit)  # A turn's markers take that many tokens.
        if not (raw and isinstance(prompt, str)):
            check_messages(messages)
        if self.lacks_template and not raw:
            raise BlockdraftError(
                "the model's file has no Jinja chat template, and none of blockdraft's fits its "
                "tokens; give one with --chat-template, or use --raw"
            )
        template = None if raw else self.tool_template if tools else self.template
        variables = template_variables(
            template, tools, thinking, reasoning_effort, template_arguments
        )
        if template and suffix:
            raise BlockdraftError("a suffix needs a raw prompt; make it one, or drop the suffix")
        if template:
            text = self._render(template, messages, variables, continue_final, limit)
            tokens = self.encode_text(text, limit=limit)
            if self._start is not None and tokens[:1] != [self._start]:
                tokens.insert(0, self._start)
            return tokens
        if [message["role"] for message in messages] != ["user"]:
            raise BlockdraftError(
                "without a chat template, a prompt must be a single text"
                + ("" if raw else "; give a template with --chat-template")
            )
        text = messages[0]["content"] or ""
        if suffix:
            text = infill_prompt(self.inner, *self._control.escape([text, suffix]))
        return self.encode_text(text, add_special_tokens=bool(text), limit=limit)

    def encode_text(
        self, text: str, *, add_special_tokens: bool = False, limit: int | None = None
    ) -> list[int]:
        inner = self._control.unescaping if BREAK in text else self.inner
        refuse_if_far_too_long(inner, _unicode(text), limit)
        # Unlike `encode`, this lets other threads run.
        (encoded,) = inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        if limit is not None and len(encoded) >= limit:
            raise ContextLengthError(len(encoded), limit)
        return list(encoded.ids)

    def _render(
        self,
        template: ChatTemplate,
        given: Messages,
        variables: Mapping[str, Any],
        continue_final: bool,
        limit: int | None,
    ) -> str:
        try:
            messages = standard_form(given, template.source)
            refuse_long_conversation(self.inner, messages, variables, limit)
            messages = [*map(self._control.escape_message, messages)]
            variables = self._control.escape(variables)
        except RecursionError as error:
            raise BlockdraftError("a message or a tool is nested too deeply; flatten it") from error
        if not continue_final:
            return render_whole(template, messages, variables)
        if (last := messages.pop())["role"] != "assistant" or "tool_calls" in last:
            raise BlockdraftError("only an assistant's text can be continued; end with one")
        end = f"({BREAK})"
        messages.append({**last, "content": last["content"] + end})
        text = render_whole(template, messages, {**variables, "add_generation_prompt": False})
        return text.rpartition(end)[0]

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for, which may be part of a character."""
        piece: str = self.inner.id_to_token(token) or ""
        byte_level = isinstance(self.inner.decoder, tokenizers.decoders.ByteLevel)
        if byte_level and all(character in _BYTES for character in piece):
            return bytes(_BYTES[character] for character in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace(SPACE, " ").encode()

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.inner.decode(list(tokens), skip_special_tokens=False))


def _is_unicode(text: str) -> bool:
    return not re.search("[\ud800-\udfff]", text)


def _unicode(text: str) -> str:
    if not _is_unicode(text):
        raise BlockdraftError("the prompt is not valid Unicode; pass it as UTF-8")
    return text

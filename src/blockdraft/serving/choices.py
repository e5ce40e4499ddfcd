"""One answer of a response, in the shapes that OpenAI's two routes give it."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from blockdraft.api.generation import Chunk, Completion
from blockdraft.engine.rules import Logprob
from blockdraft.serving.parsing import Parser
from blockdraft.text.tokenizer import Tokenizer

Json = dict[str, Any]


class Choice(ABC):
    def __init__(self, index: int, tokenizer: Tokenizer) -> None:
        self.index, self._tokenizer = index, tokenizer
        self.completion: Completion | None = None

    @abstractmethod
    def add(self, chunk: Chunk) -> Json:
        """Take in a chunk, and return it as a stream shows it."""

    @abstractmethod
    def whole(self) -> Json:
        """Everything taken in, as an unstreamed response shows it."""

    @property
    def finish_reason(self) -> str | None:
        return self.completion.finish_reason if self.completion else None

    def _shaped(self, **fields: Any) -> Json:
        return {"index": self.index, "finish_reason": self.finish_reason} | fields

    def _text(self, token: int) -> str:
        return self._tokenizer.token_bytes(token).decode(errors="replace")


class TextChoice(Choice):
    def __init__(self, index: int, tokenizer: Tokenizer) -> None:
        super().__init__(index, tokenizer)
        self._length = 0
        self._offsets: list[int] = []

    def add(self, chunk: Chunk) -> Json:
        self.completion = chunk.completion
        for piece in chunk.pieces:
            self._offsets.append(self._length)
            self._length += len(piece)
        return self._shaped(text=chunk.text, logprobs=self._logprobs(chunk.logprobs))

    def whole(self) -> Json:
        assert self.completion
        logprobs = self._logprobs(self.completion.logprobs)
        return self._shaped(text=self.completion.text, logprobs=logprobs)

    def _logprobs(self, latest: Sequence[Logprob] | None) -> Json | None:
        if latest is None:
            return None
        return {
            "tokens": [self._text(entry.token) for entry in latest],
            "token_logprobs": [entry.logprob for entry in latest],
            "top_logprobs": [{self._text(t): value for t, value in entry.top} for entry in latest],
            "text_offset": self._offsets[-len(latest) :],
        }


class ChatChoice(Choice):
    def __init__(self, index: int, tokenizer: Tokenizer, parser: Parser, one_call: bool) -> None:
        super().__init__(index, tokenizer)
        self._parser, self._one_call = parser, one_call
        self._texts: dict[str, str] = {}
        self._calls: list[Json] = []
        self._opening = {"role": "assistant"}

    @property
    def finish_reason(self) -> str | None:
        reason = super().finish_reason
        return "tool_calls" if reason == "stop" and self._calls else reason

    def add(self, chunk: Chunk) -> Json:
        self.completion = chunk.completion
        delta: Json = dict(self._opening)
        self._opening = {}
        for kind, text, name in self._parser.feed(chunk.text, last=bool(chunk.completion)):
            if kind != "call":
                key = "content" if kind == "content" else "reasoning_content"
                for texts in (delta, self._texts):
                    texts[key] = texts.get(key, "") + text
            elif not (self._one_call and self._calls):
                call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
                self._calls.append(call | {"function": {"name": name, "arguments": text}})
                indexed = self._calls[-1] | {"index": len(self._calls) - 1}
                delta.setdefault("tool_calls", []).append(indexed)
        return self._shaped(delta=delta, logprobs=self._logprobs(chunk.logprobs))

    def whole(self) -> Json:
        assert self.completion
        message: Json = {"role": "assistant", "content": None if self._calls else ""}
        message |= self._texts | ({"tool_calls": self._calls} if self._calls else {})
        return self._shaped(message=message, logprobs=self._logprobs(self.completion.logprobs))

    def _logprobs(self, latest: Sequence[Logprob] | None) -> Json | None:
        def scored(token: int, logprob: float) -> Json:
            data = self._tokenizer.token_bytes(token)
            return {"token": self._text(token), "logprob": logprob, "bytes": list(data)}

        if latest is None:
            return None
        return {
            "content": [
                scored(token, logprob) | {"top_logprobs": [scored(*other) for other in top]}
                for token, logprob, top in latest
            ]
        }


def usage(completions: Sequence[Completion], per_prompt: int) -> Json:
    """A prompt counts once, however many answers it has."""
    prompts = completions[::per_prompt]
    read = sum(completion.prompt_tokens for completion in prompts)
    written = sum(len(completion.token_ids) for completion in completions)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in prompts)},
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(c.accepted_guesses for c in completions),
            "rejected_prediction_tokens": sum(c.rejected_guesses for c in completions),
        },
    }

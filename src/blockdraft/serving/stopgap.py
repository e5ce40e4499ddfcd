"""The tools that a request offers, and how a model's answer to them is kept in shape and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from blockdraft.api.loading import Model
from blockdraft.engine.rules import Rule
from blockdraft.errors import BlockdraftError
from blockdraft.serving import parsing
from blockdraft.serving.calls import call_schema
from blockdraft.text.grammar import JsonRule


class Span(NamedTuple):
    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


@dataclass(frozen=True)
class Tools:
    schemas: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    strict: frozenset[str] = frozenset()
    required: bool = False
    parallel: bool = True


class Parser:
    def __init__(self, inner: parsing.Parser) -> None:
        self._inner = inner

    def feed(self, text: str, *, last: bool = False) -> list[Span]:
        spans = []
        for kind, body, name in self._inner.feed(text, last=last):
            call = [Span("call", name), Span("arguments", body)]
            spans += call if kind == "call" else [Span(kind, body)]
        return spans


class AnswerFormat:
    def __init__(
        self,
        model: Model,
        tools: Tools,
        json_schema: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = False,
    ) -> None:
        nothing = {"type": "object", "additionalProperties": False}
        self._model, self._required = model, tools.required
        self._tools = {name: schema or nothing for name, schema in tools.schemas.items()}
        self._schema = call_schema(self._tools) if tools.required else json_schema
        readable = parsing.CALL in model.tokenizer.template_source
        if self._tools and not tools.required and not readable:
            raise BlockdraftError("this model's calls cannot be read; force one with tool_choice")

    def rule(self, prompt: Sequence[int]) -> Rule | None:
        model = self._model
        if self._schema is None:
            return None
        return JsonRule(self._schema, model.tokenizer, model.target.vocab_size, model.eos_tokens)

    def parser(self, prompt: Sequence[int]) -> Parser:
        tokenizer = self._model.tokenizer
        reasons = parsing.THINK in tokenizer.template_source and self._schema is None
        opened = reasons and tokenizer.decode(prompt[-8:]).rstrip().endswith(parsing.THINK)
        start: parsing.Kind = "call" if self._required else "reasoning" if opened else "content"
        return Parser(parsing.Parser(reasons=reasons, tools=self._tools, start=start))

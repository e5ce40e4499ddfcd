"""From a request's tools and schema to a rule and a parser for each of its answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from blockdraft.api.loading import Model
from blockdraft.engine.rules import Rule
from blockdraft.errors import BlockdraftError
from blockdraft.serving.tools.formats import HERMES, call_format, thoughts_format
from blockdraft.serving.tools.functions import Tools
from blockdraft.serving.tools.grammars import Grammars
from blockdraft.serving.tools.parser import Parser
from blockdraft.serving.tools.rule import AnswerRule
from blockdraft.serving.tools.syntax import Syntax
from blockdraft.text.fitting import lists_tools
from blockdraft.text.grammar import vocabulary_of


class AnswerFormat:
    """Whatever is wrong with a request's schemas is found by the time it has given a rule."""

    def __init__(
        self,
        model: Model,
        tools: Tools,
        json_schema: Mapping[str, Any] | None = None,
        skip_special_tokens: bool = False,
    ) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        template = tokenizer.tool_template if tools.schemas else tokenizer.template
        source = template.source if template else ""
        self._thoughts, form = thoughts_format(source), call_format(source)
        if tools.schemas and not (template and lists_tools(template)):
            form = HERMES  # The system message then lists them, and asks for this.
        if tools.schemas and not (form or tools.required):
            raise BlockdraftError(
                "blockdraft cannot parse this model's tool calls; force one with tool_choice"
            )
        form = form or HERMES
        self._grammars = None
        if tools.schemas or json_schema is not None:
            vocabulary = vocabulary_of(tokenizer, model.target.vocab_size, model.eos_tokens)
            self._grammars = Grammars(vocabulary, form, tools, json_schema)
            self._grammars.answers(follows=False)
        skipped = tokenizer.special_tokens if skip_special_tokens else ()
        self._syntax = Syntax(
            self._thoughts,
            form,
            self._grammars.functions if self._grammars else (),
            parallel=tools.parallel and form.parallel,
            calls_follow_content=json_schema is None,
            skipped=[tokenizer.decode([token]) for token in skipped],
        )

    def parser(self, prompt: Sequence[int]) -> Parser:
        opener, closer = self._thoughts or ("", "")
        end = self._end_of(prompt)
        return Parser(self._syntax, thinking=end.rfind(opener) > end.rfind(closer))

    def rule(self, prompt: Sequence[int]) -> Rule | None:
        if not (grammars := self._grammars):
            return None
        parser = self.parser(prompt)
        first = [] if parser.thinking else grammars.answers(follows=False)
        if first and (opener := self._thought_opener(prompt)):
            first.append(grammars.literal(opener))
        return AnswerRule(grammars, parser, first)

    def _thought_opener(self, prompt: Sequence[int]) -> str:
        """A model that has tokens for it may think first, unless its prompt has just done so."""
        if not self._thoughts or self._thoughts.closer in self._end_of(prompt):
            return ""
        has_token = self._tokenizer.inner.token_to_id(self._thoughts.closer) is not None
        return self._thoughts.opener if has_token else ""

    def _end_of(self, prompt: Sequence[int]) -> str:
        """From its last control token on, which leaves out what users and tools wrote."""
        control = self._tokenizer.control_tokens
        places = (place for place in reversed(range(len(prompt))) if prompt[place] in control)
        return self._tokenizer.decode(prompt[next(places, -8) :])

"""The compiled grammars for the parts of one request's answers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.serving.tools.formats import CallFormat, escaped
from blockdraft.serving.tools.functions import Function, Tools
from blockdraft.serving.tools.lark import call_grammar, lead
from blockdraft.text.grammar import Grammar, Vocabulary


class Grammars:
    """Each grammar that it hands out is fresh. One that `follows` may begin with white space."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        form: CallFormat,
        tools: Tools,
        json_schema: Mapping[str, Any] | None,
    ) -> None:
        self.vocabulary, self._form, self._required = vocabulary, form, tools.required
        self.parallel = tools.parallel and form.parallel
        self.bound = tools.required or json_schema is not None  # No free text but thoughts.
        self._json_schema = None if tools.required else json_schema
        self.functions = tools.functions()
        if self.functions:
            try:
                self._larks = self._compiled(self.functions)
            except BlockdraftError:
                self.functions = [self._usable(function) for function in self.functions]
                self._larks = self._compiled(self.functions)

    def call(self, *, follows: bool) -> Grammar:
        return self._call(self._larks, lead(self._form) * follows)

    def answers(self, *, follows: bool) -> list[Grammar]:
        """The alternatives for what comes beside thoughts. There are none if it is free."""
        grammars = [self.call(follows=follows)] if self.functions and self.bound else []
        if self._json_schema is not None:
            header = f" /{escaped(text)}/" if (text := self._form.before_content) else ""
            before = lead(self._form) * follows + header
            grammars.append(Grammar.of_json(self.vocabulary, self._json_schema, before))
        return grammars

    def literal(self, text: str) -> Grammar:
        return Grammar(self.vocabulary, f"start: /{escaped(text)}/")

    def _call(self, larks: Sequence[str], before: str) -> Grammar:
        return Grammar(self.vocabulary, *(f"start: {before} calls\n{lark}" for lark in larks))

    def _compiled(self, functions: Sequence[Function]) -> list[str]:
        """A forced call allows only the usual spacing, so more of it can be guessed."""
        write = partial(call_grammar, self._form, functions, parallel=self.parallel)
        try:
            larks = [write(usual=usual) for usual in ([True] if self._required else [False, True])]
        except RecursionError as error:
            raise BlockdraftError("the JSON schema is too deep; flatten it") from error
        self._call(larks, "")
        return larks

    def _usable(self, function: Function) -> Function:
        """A tool that is not strict falls back to its shape if its schema does not compile."""
        try:
            self._compiled([function])
        except BlockdraftError as error:
            if function.strict or function.schema.shape_only:
                raise BlockdraftError(f"tool {function.name!r:.80}: {error}") from error
            return self._usable(function._replace(schema=function.schema.shape()))
        return function

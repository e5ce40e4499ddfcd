"""The compiled grammars for the parts of one request's answers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.serving.tools.functions import Function, Tools
from blockdraft.serving.tools.lark import call_grammar, lead
from blockdraft.text.calls.formats import CallFormat, escaped
from blockdraft.text.grammar import Grammar, Vocabulary, compiles, refuse_continuing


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

    def continuing(self, begun: str, call: str, *, is_open: bool) -> list[Grammar]:
        """The alternatives after the text `begun`. Its end, `call`, may be the start of a call."""
        calls = []
        if self.functions and (is_open or self._required):
            grammar = self.call(follows=not call)
            calls = [grammar] if grammar.read(call) else []
        if self._json_schema is not None and not calls:
            return [Grammar.of_json(self.vocabulary, self._json_schema, begun=begun)]
        if (is_open or self._required) and not calls:
            refuse_continuing()
        return calls

    def call_length(self, text: str) -> int:
        """Of the valid call that the text begins with, or 0."""
        grammar = self.call(follows=False)
        for size, character in enumerate(text, 1):
            if not grammar.read(character):
                break
            if grammar.complete:
                return size
        return 0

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
        """A tool that is not strict loses the keywords that do not compile.

        If they fail only together, it loses all but its types and members.
        """
        fallbacks = [] if function.strict else [compiles, lambda node: False]
        while True:
            try:
                self._compiled([function])
            except BlockdraftError as error:
                if not fallbacks:
                    raise BlockdraftError(f"tool {function.name!r:.80}: {error}") from error
                function = function._replace(schema=function.schema.relaxed(fallbacks.pop(0)))
            else:
                return function

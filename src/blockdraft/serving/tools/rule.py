"""The rule that constrains an answer: from where a call opens, or throughout if it must."""

import codecs
from collections.abc import Sequence

import numpy as np

from blockdraft.arrays import Floats
from blockdraft.serving.tools.grammars import Grammars
from blockdraft.serving.tools.parser import Parser
from blockdraft.text.grammar import Grammar


class AnswerRule:
    """It follows the answer with a parser of its own, so both agree on where a call begins."""

    def __init__(self, grammars: Grammars, parser: Parser, first: list[Grammar]) -> None:
        self._grammars, self._parser, self._alternatives = grammars, parser, first
        self._vocabulary = grammars.vocabulary
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._calls = 0  # Those that have been dealt with.
        self._between_calls = False  # Only another call or the end may come.

    def adjust(self, logits: Floats) -> None:
        ends, parser = self._vocabulary.ends, self._parser
        if self._alternatives or self._between_calls:
            allowed = np.zeros(len(logits), np.bool_)
            for grammar in self._alternatives:
                allowed |= grammar.allowed()
            if self._between_calls:  # A model that has called is never pushed into calling again.
                allowed &= allowed[logits.argmax()]
                allowed[ends] = True
            np.putmask(logits, ~allowed, -np.inf)
        elif parser.thinking and self._grammars.bound and not parser.calls:
            logits[ends] = -np.inf

    def advance(self, token: int) -> None:
        parser, grammars, was_thinking = self._parser, self._grammars, self._parser.thinking
        if token in self._vocabulary.ends:
            return
        parser.feed(self._decode(self._vocabulary.tokens[token]))
        for grammar in self._alternatives:
            grammar.advance(token)
        left = [grammar for grammar in self._alternatives if not grammar.broken]
        self._between_calls &= not parser.opening
        if parser.thinking != was_thinking:
            left, self._calls = [] if parser.thinking else grammars.answers(follows=True), 0
        elif parser.calls > self._calls and all(grammar.complete for grammar in left):
            self._calls = parser.calls
            self._between_calls = not parser.thinking and (grammars.bound or not grammars.parallel)
            left = (
                [grammars.call(follows=True)] if self._between_calls and grammars.parallel else []
            )
        self._alternatives = left or self._opened_call()

    def expected(self, guesses: Sequence[int]) -> int | None:
        is_settled = len(self._alternatives) == 1 and not self._between_calls
        return self._alternatives[0].expected(guesses) if is_settled else None

    def _opened_call(self) -> list[Grammar]:
        if not (text := self._parser.opening):
            return []
        grammar = self._grammars.call(follows=False)
        for token in self._vocabulary(text.encode()):
            grammar.advance(token)
        return [] if grammar.broken else [grammar]

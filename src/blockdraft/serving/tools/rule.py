"""The rules for a chat's answer. Each follows it with a parser of its own."""

import codecs
from collections.abc import Sequence

import numpy as np

from blockdraft.arrays import Floats
from blockdraft.serving.tools.grammars import Grammars
from blockdraft.serving.tools.parser import Parser
from blockdraft.text.grammar import Grammar
from blockdraft.text.tokenizer import Tokenizer

_MORE_BYTES = 3  # That a character may still need. A thought does not end inside one.


class AnswerRule:
    """Constrains an answer from where a call opens, or throughout if it must. Thoughts are free."""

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
        elif parser.thinking and self._grammars.bound and not self._ends_with_call(logits):
            logits[ends] = -np.inf

    def advance(self, token: int) -> None:
        parser, grammars, was_thinking = self._parser, self._grammars, self._parser.thinking
        if token in self._vocabulary.ends:
            return
        parser.feed(self._decode(self._vocabulary.tokens[token]))
        for grammar in self._alternatives:
            grammar.advance(token)
        left = [grammar for grammar in self._alternatives if not grammar.broken]
        self._between_calls &= not parser.open_call
        if parser.thinking != was_thinking:
            left = [] if parser.thinking else grammars.answers(follows=True)
        elif parser.calls > self._calls and all(grammar.complete for grammar in left):
            self._calls = parser.calls
            self._between_calls = grammars.bound or not grammars.parallel
            left = (
                [grammars.call(follows=True)] if self._between_calls and grammars.parallel else []
            )
        self._alternatives = left or self._opened_call()

    def expected(self, guesses: Sequence[int]) -> int | None:
        is_settled = len(self._alternatives) == 1 and not self._between_calls
        return self._alternatives[0].expected(guesses) if is_settled else None

    def _ends_with_call(self, logits: Floats) -> bool:
        """Whether the model wants to end inside its thought, and has made a call there."""
        return logits.argmax() in self._vocabulary.ends and bool(self._parser.drafted())

    def _opened_call(self) -> list[Grammar]:
        if not (text := self._parser.open_call):
            return []
        grammar = self._grammars.call(follows=False)
        return [grammar] if grammar.read(text) else []


class ThinkingBudget:
    """Closes a thought for the model, once its thoughts have taken `budget` tokens."""

    def __init__(self, tokenizer: Tokenizer, parser: Parser, closer: str, budget: int) -> None:
        self._tokenizer, self._parser, self._left = tokenizer, parser, budget
        self._closer = tokenizer.encode_text(closer)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._due: list[int] = []
        self._check()

    def adjust(self, logits: Floats) -> None:
        if self._due:
            logits.fill(-np.inf)
            logits[self._due[0]] = 0

    def advance(self, token: int) -> None:
        self._left -= self._parser.thinking
        self._parser.feed(self._decoder.decode(self._tokenizer.token_bytes(token)))
        del self._due[:1]
        self._check()

    def _check(self) -> None:
        grace = _MORE_BYTES if self._decoder.getstate()[0] else 0
        if self._parser.thinking and self._left + grace <= 0 and not self._due:
            self._due = list(self._closer)

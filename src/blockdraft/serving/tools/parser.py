"""Telling reasoning, content and tool calls apart as text arrives.

What comes out does not depend on how the text is cut into chunks.
"""

import re
from typing import Literal, NamedTuple

from blockdraft.serving.tools.arguments import JsonReader, Reader, reader_for
from blockdraft.serving.tools.syntax import Syntax


class Span(NamedTuple):
    """`call` begins one, and holds its name. `arguments` adds JSON to the latest call."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class Parser:
    def __init__(self, syntax: Syntax, *, thinking: bool = False) -> None:
        self.thinking = thinking
        self.calls = 0  # Whole ones, which count in a thought only while it is open.
        self._syntax = syntax
        self._step = self._text
        self._buffer = self._opener = ""
        self._spans: list[Span] = []
        self._reader: Reader = JsonReader()
        self._at_start = True  # Nothing has come but thoughts.
        # White space is held back, because it is dropped where it pads a tag.
        self._space, self._after_tag = "", thinking
        # A call inside reasoning counts only if the reasoning never closes, so both are kept.
        self._as_calls: list[Span] = []
        self._as_thought: list[str] = []

    @property
    def opening(self) -> str:
        """The text of a call that has begun, until its name is known."""
        return self._buffer if self._step == self._head else ""

    def feed(self, text: str, *, last: bool = False) -> list[Span]:
        self._buffer += text
        while self._step(last):
            pass
        if last:
            self._finish()
        spans, self._spans = self._spans, []
        return spans

    # Each step deals with the start of the buffer, and returns whether to go on.

    def _text(self, last: bool) -> bool:
        syntax, thoughts = self._syntax, self._syntax.thoughts
        usual = syntax.in_thought if self.thinking else syntax.in_content
        if self._at_start and not self.thinking:
            end, marker = syntax.at_start.find(self._buffer, last)
            if self._buffer[:end].strip():
                self._at_start = False
                return True
        else:
            end, marker = usual.find(self._buffer, last)
        self._say(self._take(end))
        if marker in syntax.openers:
            self._opener, self._step = marker, self._head
        elif thoughts and marker == (thoughts.closer if self.thinking else thoughts.opener):
            self._switch_thinking(marker)
        elif self._take(len(marker)) in syntax.form.ignored:
            self._after_tag = self._at_start
        return bool(marker)

    def _head(self, last: bool) -> bool:
        syntax, size = self._syntax, len(self._opener)
        if match := syntax.head.match(self._buffer):
            return self._begin_call(match)
        interrupted = syntax.interruptions.find(self._buffer[size:], True)[1]
        if not (last or interrupted or len(self._buffer) > syntax.longest_head):
            return False
        self._say(self._take(size))  # It was only a mention, or was cut off.
        self._at_start &= self.thinking
        self._step = self._text
        return True

    def _arguments(self, last: bool) -> bool:
        given, size = self._reader.read(self._buffer)
        self._take(size)
        self._give(Span("arguments", given))
        if self._reader.done:
            self.calls, self._step = self.calls + 1, self._tail
        return self._reader.done

    def _tail(self, last: bool) -> bool:
        syntax = self._syntax
        if match := syntax.next_head.match(self._buffer):
            return self._begin_call(match)
        if not (match := syntax.tail.match(self._buffer)) and not last:
            return False
        self._take(match.end() if match else len(self._buffer))
        self._step, self._after_tag = self._text, True
        return True

    def _begin_call(self, head: re.Match[str]) -> bool:
        function, kind = self._syntax.functions[head[1]], self._syntax.form.arguments
        if self.thinking and not self._as_thought:
            self._as_thought = [self._space]
        self._take(head.end())
        self._space, self._step = "", self._arguments
        self._give(Span("call", function.name))
        self._reader = reader_for(kind, function)
        self._at_start &= self.thinking
        return True

    def _switch_thinking(self, marker: str) -> None:
        self._drop_drafts()
        self._take(len(marker))
        self.thinking, self._space, self._after_tag = not self.thinking, "", True

    def _drop_drafts(self) -> None:
        if self._as_thought:
            self._spans.append(Span("reasoning", "".join(self._as_thought).rstrip()))
            self._as_calls, self._as_thought, self._space, self.calls = [], [], "", 0

    def _finish(self) -> None:
        if self._as_calls and self.calls:
            self._spans += self._as_calls
        else:
            self._drop_drafts()
            self._give(Span("reasoning" if self.thinking else "content", self._space))

    def _take(self, size: int) -> str:
        taken, self._buffer = self._buffer[:size], self._buffer[size:]
        if self._as_thought:
            self._as_thought.append(taken)
        return taken

    def _say(self, text: str) -> None:
        text = self._space + (text.lstrip() if self._after_tag else text)
        said = text.rstrip() if self._syntax.has_tags else text
        self._space, self._after_tag = text[len(said) :], self._after_tag and not text
        self._give(Span("reasoning" if self.thinking else "content", said))

    def _give(self, span: Span) -> None:
        surplus = self.calls and not self._syntax.parallel and span.kind in ("call", "arguments")
        if span.text and not surplus:
            (self._as_calls if self._as_thought else self._spans).append(span)

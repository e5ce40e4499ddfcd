"""Turning tokens into text as they come, without splitting a character or a stop string."""

from collections.abc import Sequence
from typing import Protocol

from blockdraft.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_BYTES = 4
_LONGEST_HOLD = 16  # Tokens. Text that stays unfinished for longer holds invalid bytes.


def overlap(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that is the start of a marker."""
    sizes = range(min(len(text), max(map(len, markers), default=0)), 0, -1)
    return next((n for n in sizes if any(m.startswith(text[-n:]) for m in markers)), 0)


class Stop(Protocol):
    """Watches one text as it grows, and says where it is to end."""

    @property
    def stopped_by(self) -> str | None: ...

    def push(self, text: str, *, last: bool = False) -> str:
        """The text that is now final."""


class StopStrings:
    """Ends a text before the first of some strings."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.stopped_by: str | None = None
        self._strings = strings
        self._held = ""  # Text that may yet turn out to begin one.

    def push(self, text: str, *, last: bool = False) -> str:
        if self.stopped_by:
            return ""
        text = self._held + text
        if found := [(text.find(x) + len(x), text.find(x)) for x in self._strings if x in text]:
            end, start = min(found)  # The one that ends first wins.
            self.stopped_by = text[start:end]
            return text[:start]
        safe = len(text) - (0 if last else overlap(text, self._strings))
        self._held = text[safe:]
        return text[:safe]


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] | Stop = (),
        context: Sequence[int] = (),
        skip_special_tokens: bool = False,
    ) -> None:
        """`context` is the tokens before the text, if its leading space is to be kept."""
        self._decode = tokenizer.decode
        self._stop = StopStrings(stop) if isinstance(stop, Sequence) else stop
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        # A token's text can depend on its neighbour, so the last finished ones stay in view.
        ends = (list(context[-size:]) for size in range(1, _CHARACTER_BYTES + 1))
        self._finished = next((end for end in ends if _UNFINISHED not in self._decode(end)), [])
        self._pending: list[int] = []
        self._given = len(self._decode(self._finished))  # Characters of the view passed on.

    @property
    def stopped_by(self) -> str | None:
        return self._stop.stopped_by

    @property
    def stopped(self) -> bool:
        return self.stopped_by is not None

    def push(self, token: int) -> str:
        """The text that this token makes final."""
        if token in self._skipped:
            return ""
        self._pending.append(token)
        text = self._decode(self._finished + self._pending)
        whole = text.rstrip(_UNFINISHED)
        if len(self._pending) >= _LONGEST_HOLD:
            whole = text[: max(len(whole), len(text) - 3)]
        new = whole[self._given :]
        self._given += len(new)
        if whole == text:
            self._finished, self._pending = self._pending, []
            self._given = len(self._decode(self._finished))
        return self._stop.push(new)

    def flush(self) -> str:
        """Whatever was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        rest = self._decode(self._finished + self._pending)[self._given :]
        return self._stop.push(rest, last=True)

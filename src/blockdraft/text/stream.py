"""Turning tokens into text as they come, without splitting a character or a stop string."""

from collections.abc import Sequence

from blockdraft.text.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_HOLD = 16  # Tokens. Text that stays unfinished for longer holds invalid bytes.


def overlap(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that is the start of a marker."""
    sizes = range(min(len(text), max(map(len, markers), default=0)), 0, -1)
    return next((n for n in sizes if any(m.startswith(text[-n:]) for m in markers)), 0)


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        context: Sequence[int] = (),
        skip_special_tokens: bool = False,
    ) -> None:
        """`context` is the token before the text, if its leading space is to be kept."""
        self.stopped_by: str | None = None
        self._decode, self._stop = tokenizer.decode, stop
        self._skipped = tokenizer.special_tokens if skip_special_tokens else frozenset()
        # A token's text can depend on its neighbour, so the last finished ones stay in view.
        self._finished = [] if _UNFINISHED in tokenizer.decode(context) else list(context)
        self._pending: list[int] = []
        self._given = len(self._decode(self._finished))  # Characters of the view passed on.
        self._held = ""  # Text that may yet turn out to begin a stop string.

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
        return self._release(new)

    def flush(self) -> str:
        """Whatever was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        text = self._release(self._decode(self._finished + self._pending)[self._given :])
        return text + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        found = [
            (text.find(stop) + len(stop), text.find(stop)) for stop in self._stop if stop in text
        ]
        if found:
            end, start = min(found)  # The stop string that ends first wins.
            self.stopped_by, self._held = text[start:end], ""
            return text[:start]
        safe = len(text) - overlap(text, self._stop)
        self._held = text[safe:]
        return text[:safe]

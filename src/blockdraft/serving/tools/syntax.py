"""What a parser looks for in the answers to one request."""

import re
from collections.abc import Callable, Iterable, Sequence

from blockdraft.serving.tools.functions import Function
from blockdraft.text.calls.formats import CallFormat, Thoughts, escaped

_LONGEST_MARKUP = 512  # Before a call's arguments, beside its name.


class Markers:
    """Finds the first of some strings in text that is still growing."""

    def __init__(self, markers: Iterable[str]) -> None:
        longest_first = sorted(markers, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._starts = {text[:size] for text in longest_first for size in range(1, len(text))}
        self._longest = max(map(len, longest_first), default=0)

    def find(self, text: str, last: bool) -> tuple[int, str]:
        """Where plain text ends, and the marker that follows it if that is certain."""
        ends = () if last else range(max(len(text) - self._longest, 0), len(text))
        doubt = next((start for start in ends if text[start:] in self._starts), len(text))
        match = self._pattern.search(text)
        return (match.start(), match[0]) if match and match.start() < doubt else (doubt, "")


class Syntax:
    def __init__(
        self,
        thoughts: Thoughts | None,
        form: CallFormat,
        functions: Sequence[Function],
        *,
        parallel: bool = True,
        calls_follow_content: bool = True,
        skipped: Iterable[str] = (),
        stop: Sequence[str] = (),
        call_length: Callable[[str], int] | None = None,
    ) -> None:
        """`call_length` measures the valid call that a text begins with. It is 0 for none."""
        self.stop, self.call_length = stop, call_length
        self.thoughts, self.form, self.parallel = thoughts, form, parallel
        self.functions = {function.written_name: function for function in functions}
        bare = [name + end for name in self.functions for end in form.after_bare_name]
        self.openers = (*form.openers, *form.first_openers, *bare) if functions else ()
        later = form.openers if functions else ()
        opening, closing = (thoughts[:1], thoughts[1:]) if thoughts else ((), ())
        skipped = [*skipped]
        self.at_start = Markers([*self.openers, *opening, *form.ignored, *skipped])
        self.in_thought = Markers([*later, *closing, *skipped])
        self.in_content = Markers([*later * calls_follow_content, *form.ignored, *skipped])
        self.interruptions = Markers([*later, *closing])
        self.has_tags = bool(thoughts or functions or form.ignored)

        names = "|".join(map(escaped, self.functions))
        self.longest_head = _LONGEST_MARKUP + max(map(len, self.functions), default=0)
        self.named = re.compile(f"{form.before_name.pattern}(?:{names})")
        self.head = re.compile(form.head(names))
        self.next_head = re.compile(form.head(names, form.between) if form.between else "(?!)")
        self.tail = re.compile(form.after_arguments.pattern)

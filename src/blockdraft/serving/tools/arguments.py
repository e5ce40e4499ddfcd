"""Reading a call's arguments as they come, and giving them out as JSON.

A reader is given the text that has not been read yet. It returns the JSON for what is certain, and
how many characters that took. It relies on the grammar for the text being well formed.
"""

import json
import re
from abc import ABC, abstractmethod

from blockdraft.serving.tools.functions import Function, Value, json_type
from blockdraft.text.calls.formats import GEMMA_QUOTE, CallFormat, Tags
from blockdraft.text.stream import overlap

# An escape in a string of a Python call.
PYTHON_ESCAPE = r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[^ux])"
# Some templates print these the Python way. Each has its JSON, and its type.
PYTHON_WORDS = {
    "True": ("true", "boolean"),
    "False": ("false", "boolean"),
    "None": ("null", "null"),
}


class Reader(ABC):
    done = False

    def read(self, text: str) -> tuple[str, int]:
        given, position = [], 0
        while not self.done and position < len(text) and (step := self._step(text, position)):
            given.append(step[0])
            position = step[1]
        return "".join(given), position

    @abstractmethod
    def _step(self, text: str, position: int) -> tuple[str, int] | None:
        """Some JSON and the position after it, or None until there is more text."""


def reader_for(form: CallFormat, function: Function) -> Reader:
    if form.arguments == "tags":
        return TagReader(form.tags, function)
    return {"json": JsonReader, "gemma": GemmaReader, "python": PythonReader}[form.arguments]()


def _inside_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class JsonReader(Reader):
    """Passes JSON on as it was written, and finds where it ends."""

    _IN_STRING = re.compile(r'[^"\\]+|\\.|"', re.DOTALL)
    _OUTSIDE = re.compile(r'[^"{}\[\],<]+|.', re.DOTALL)

    def __init__(self) -> None:
        self._open: list[str] = []
        self._in_string = False

    def _step(self, text: str, position: int) -> tuple[str, int] | None:
        if not (
            match := (self._IN_STRING if self._in_string else self._OUTSIDE).match(text, position)
        ):
            return None
        piece, inside = match[0], bool(self._open)
        if piece == '"':
            self._in_string = not self._in_string
        elif not self._in_string and piece in ("{", "["):
            self._open.append(piece)
        elif not self._in_string and piece in ("}", "]"):
            del self._open[-1:]
            self.done = not self._open
        return piece if inside or self._open else "", match.end()


class GemmaReader(JsonReader):
    """Gemma 4 writes `{city:<|"|>Paris<|"|>}`."""

    _NAME = re.compile(r'\s*(?:(?=["}])|([^\s:"}]+)\s*:)')

    def __init__(self) -> None:
        super().__init__()
        self._in_text = self._before_name = False

    def _step(self, text: str, position: int) -> tuple[str, int] | None:
        if self._before_name:
            if not (match := self._NAME.match(text, position)):
                return None
            self._before_name = False
            return f'"{_inside_quotes(match[1])}":' if match[1] else "", match.end()
        if self._in_string:
            return super()._step(text, position)
        if text.startswith(GEMMA_QUOTE, position):
            self._in_text = not self._in_text
            return '"', position + len(GEMMA_QUOTE)
        if self._in_text or text[position] == "<":
            if (end := text.find(GEMMA_QUOTE, position)) < 0:
                end = len(text) - overlap(text[position:], [GEMMA_QUOTE])
            return (_inside_quotes(text[position:end]), end) if end > position else None
        step = super()._step(text, position)
        self._before_name = text[position] in "{," and self._open[-1:] == ["{"]
        return step


class PythonReader(Reader):
    """LFM2 writes `(city='Paris', exact=True)`, and may write any value as JSON."""

    _NAME = re.compile(r"\s*(?:(?=\))|([^\s=)][^=]*?)\s*=)")
    _IN_STRING = re.compile(rf"""[^'"\\]+|['"]|{PYTHON_ESCAPE}""")
    _OUTSIDE = re.compile(rf"{'|'.join(PYTHON_WORDS)}|[^TFN]")

    def __init__(self) -> None:
        self._depth, self._quote, self._before_name = 0, "", False

    def _step(self, text: str, position: int) -> tuple[str, int] | None:
        pattern = self._IN_STRING if self._quote else self._OUTSIDE
        if not (match := (self._NAME if self._before_name else pattern).match(text, position)):
            return None
        if self._before_name:
            self._before_name = False
            space = " " * match[0].startswith(" ")
            return f'{space}"{_inside_quotes(match[1])}": ' if match[1] else "", match.end()
        return (self._in_string if self._quote else self._outside)(match[0]), match.end()

    def _in_string(self, piece: str) -> str:
        if piece == self._quote:
            self._quote = ""
            return '"'
        if piece.startswith("\\x"):
            return f"\\u00{piece[2:]}"
        if piece[0] == "\\" and piece[1] in '"\\/bfnrtu':
            return piece
        return "'" if piece == "\\'" else _inside_quotes(piece)  # Python keeps an unknown escape.

    def _outside(self, piece: str) -> str:
        if piece in ("'", '"'):
            self._quote = piece
            return '"'
        self._depth += (piece in "([{") - (piece in ")]}")
        self._before_name = self._depth == 1 and piece in "(,"
        self.done = not self._depth
        return {"(": "{", ")": "}"}.get(piece) or PYTHON_WORDS.get(piece, [piece])[0]


class TagReader(Reader):
    """Qwen writes `<parameter=city>Paris</parameter>`. Others spell their tags differently."""

    def __init__(self, tags: Tags, function: Function) -> None:
        self._tags, self._function = tags, function
        key = f"{tags.before_key.pattern}({tags.key}){tags.after_key.pattern}"
        padding = f"(?:{tags.padding}|(?=[^{tags.padding}]))" if tags.padding else ""
        self._next = re.compile(f"(?:{tags.start.pattern})?(?:{tags.end.pattern}|{key}{padding})")
        self._count = 0
        self._value: Value | None = None
        self._quote: str | None = None  # What the value is given out between, once that is known.

    def _step(self, text: str, position: int) -> tuple[str, int] | None:
        if self._value is None:
            return self._tag(text, position)
        value, before, closer = self._value, "", self._tags.after_value
        ends = (end := text.find(closer, position)) >= 0
        if not ends:
            end = len(text) - overlap(text[position:], [closer])
        written = text[position:end].removesuffix(self._tags.padding)
        if self._quote is None:
            if (quote := _quote_for(value, written, ends)) is None:
                return None
            before = self._quote = quote
            written = written if quote else PYTHON_WORDS.get(written, [written])[0]
        given = before + (_inside_quotes(written) if self._quote else written)
        if not ends:
            return (given, position + len(written)) if given else None
        given, self._value, self._quote = given + self._quote, None, None
        return given, end + len(closer)

    def _tag(self, text: str, position: int) -> tuple[str, int] | None:
        if not (match := self._next.match(text, position)):
            return None
        if match[1] is None:
            self.done = True
            return "}" if self._count else "{}", match.end()
        self._value, self._count = self._function.parameter(match[1]), self._count + 1
        return f'{", " if self._count > 1 else "{"}"{_inside_quotes(match[1])}": ', match.end()


def _quote_for(value: Value, written: str, whole: bool) -> str | None:
    """A quotation mark if the value is a string, nothing if it is JSON, or None if unknown yet."""
    types = value.other_types
    if not whole:
        if len(written) <= len("False"):
            return None
        if not (value.any_text or value.words):
            return ""
        return '"' if types <= {"null", "boolean"} else None
    if written in value.words:
        return '"'
    if not value.any_text:
        return ""
    try:
        parsed = json.loads(PYTHON_WORDS.get(written, [written])[0])
        json.dumps(parsed, allow_nan=False)  # Python reads NaN, which is not JSON.
    except (ValueError, RecursionError):
        return '"'
    return "" if json_type(parsed) in types - {"string"} and written == written.strip() else '"'

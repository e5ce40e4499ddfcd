"""Naming the kinds of file that people give by mistake, from their first bytes."""

import re
from typing import NamedTuple


class Kind(NamedTuple):
    name: str
    to_text: str  # How its user gets text from it.


_KINDS = {
    rb"%PDF-\d": Kind("a PDF", "extract its text first, as `pdftotext` does"),
    rb"PK\x03\x04.*(xl/work|opendocument\.spreadsheet|Index/Tables/)": Kind(
        "a spreadsheet", "save it as CSV"
    ),
    rb"PK\x03\x04.*(word/document|ppt/(slide|presentation)|opendocument\.)": Kind(
        "an office document", "save it as plain text"
    ),
    rb"\xd0\xcf\x11\xe0": Kind("an Excel or Word file", "save it as CSV or plain text"),
    rb"PK\x03\x04": Kind("a ZIP archive", "unpack it first"),
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": Kind("compressed", "unpack it first"),
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{,9}\0|RIFF....WEBP": Kind("an image", "give text instead"),
}


def kind_of(start: bytes) -> Kind | None:
    return next((kind for x, kind in _KINDS.items() if re.match(x, start, re.DOTALL)), None)

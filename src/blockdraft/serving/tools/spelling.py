"""Patterns for the names and the words in a call's arguments, in each format."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from blockdraft.serving.tools.arguments import PYTHON_ESCAPE, PYTHON_WORDS
from blockdraft.serving.tools.functions import Value
from blockdraft.text.calls.formats import Tags, escaped, exact
from blockdraft.text.calls.writing import as_json
from blockdraft.text.schema import refuse_schema

_BARE_NAME = r"[^\s<>:{}\[\],\x22]{1,100}"
_KEYWORD = r"[^\s=(),\x22\x27]{1,100}"
_JSON_TEXT = r"\x22[^\x22\\\x00-\x1f]*\x22"
_PYTHON_TEXT = "|".join(rf"{q}(?:[^{q}\\]|{PYTHON_ESCAPE})*{q}" for q in (r"\x22", r"\x27"))


class Naming(NamedTuple):
    """How an object's members are named: one that its schema lists, and any other."""

    listed: Callable[[str], str]
    further: str


def python_constants(value: Value) -> list[str]:
    """Those of True, False and None that the value may be."""
    return [
        word
        for word, (text, kind) in PYTHON_WORDS.items()
        for branch in value.others
        if branch["type"] == kind and ("const" not in branch or json.dumps(branch["const"]) == text)
    ]


def python_words(value: Value) -> list[str]:
    """Terminals for the strings and the constants that the value may be."""
    strings = [_PYTHON_TEXT] if value.any_text else map(_python_string, value.words)
    return [f"/{pattern}/" for pattern in (*strings, *python_constants(value))]


def _python_string(text: str) -> str:
    return exact(as_json(text), *[repr(text)] * text.isprintable()).pattern


def _json_string(text: str) -> str:
    return escaped(as_json(text))


def _gemma_name(name: str) -> str:
    return escaped(name) if re.fullmatch(_BARE_NAME, name) else _json_string(name)


def _bare_name(writable: str, name: str) -> str:
    if not re.fullmatch(writable, name):
        refuse_schema(f"this model cannot write the name {name!r:.60}")
    return escaped(name)


def tag_names(tags: Tags) -> Naming:
    return Naming(partial(_bare_name, tags.key), _BARE_NAME)


KEYWORDS = Naming(partial(_bare_name, _KEYWORD), _KEYWORD)
KEYS = {  # Between braces, by the kind of arguments.
    "json": Naming(_json_string, _JSON_TEXT),
    "tags": Naming(_json_string, _JSON_TEXT),
    "gemma": Naming(_gemma_name, _BARE_NAME),
    "python": Naming(_python_string, _PYTHON_TEXT),
}

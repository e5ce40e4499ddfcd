"""A chat template that a user gives in place of the model's."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from blockdraft.errors import BlockdraftError
from blockdraft.text.encodings import open_text
from blockdraft.text.template import ChatTemplate

_JINJA = re.compile(r"\{[{%]")
_GO = re.compile(r"\{\{-?\s*(if |range )?\.(Prompt|System|Messages)\b")


def given_template(given: str | os.PathLike[str] | None) -> str | None:
    """From Jinja text, a file of it, or a JSON config that holds it."""
    if given is None:
        return None
    if not isinstance(given, str | os.PathLike) or not given:
        raise BlockdraftError(f"chat_template is {given!r:.40}; give a Jinja file, or its text")
    if isinstance(given, str) and _JINJA.search(given):
        name, text = "chat_template", given
    else:
        with open_text(Path(given).expanduser()) as file:
            name, text = os.fspath(given), _unwrapped(file.read())
    if _GO.search(text):
        raise BlockdraftError(f"{name} is a Go template, as Ollama has; give one in Jinja")
    if not (_JINJA.search(text) and "messages" in text):
        raise BlockdraftError(f"{name} has no Jinja template that reads messages; give one")
    ChatTemplate(text, {}, name)
    return text


def _unwrapped(text: str) -> str:
    """tokenizer_config.json has one template, or a list of named ones."""
    if not re.match(r'\s*\{\s*"', text):
        return text
    with suppress(ValueError, AttributeError, TypeError, RecursionError):
        held = json.loads(text).get("chat_template", "")
        named = held if isinstance(held, list) else [{"name": "default", "template": held}]
        return next((str(x.get("template")) for x in named if x.get("name") == "default"), "")
    return ""

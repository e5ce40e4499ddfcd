"""Writing calls as a model would, where its chat template does not."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from blockdraft.text.calls.formats import GEMMA_QUOTE, CallFormat, Tags

Call = tuple[str, Mapping[str, Any]]  # A function's name, and its arguments.


def write_calls(form: CallFormat, calls: Sequence[Call]) -> str:
    start, end = form.before_name.usual, form.after_arguments.usual
    between = form.between.usual if form.between else f"{end}\n{start}"
    write = partial(_tags, form.tags) if form.arguments == "tags" else _WRITERS[form.arguments]
    texts = [form.naming(name).usual + write(arguments) for name, arguments in calls]
    return start + between.join(texts) + end


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _tags(tags: Tags, arguments: Mapping[str, Any]) -> str:
    text = tags.start.usual
    for name, value in arguments.items():
        text += tags.before_key.usual + name + tags.after_key.usual + tags.padding
        text += (value if isinstance(value, str) else as_json(value)) + tags.padding
        text += tags.after_value
    return text + tags.end.usual


def _gemma(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_gemma(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else as_json(value)


def _python(arguments: Mapping[str, Any]) -> str:
    texts = {name: as_json(x) if isinstance(x, str) else repr(x) for name, x in arguments.items()}
    return f"({', '.join(f'{name}={text}' for name, text in texts.items())})"


_WRITERS: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "json": as_json,
    "gemma": _gemma,
    "python": _python,
}

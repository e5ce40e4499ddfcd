"""Writing calls as a model would, where its chat template does not."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from blockdraft.text.calls.formats import GEMMA_QUOTE, CallFormat

Call = tuple[str, Mapping[str, Any]]  # A function's name, and its arguments.


def write_calls(form: CallFormat, calls: Sequence[Call]) -> str:
    start, end = form.before_name.usual, form.after_arguments.usual
    between = form.between.usual if form.between else f"{end}\n{start}"
    write = _WRITERS[form.arguments]
    texts = [name + form.after_name.usual + write(arguments) for name, arguments in calls]
    return start + between.join(texts) + end


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _tags(arguments: Mapping[str, Any]) -> str:
    texts = {name: x if isinstance(x, str) else as_json(x) for name, x in arguments.items()}
    tags = [f"\n<parameter={name}>\n{text}\n</parameter>" for name, text in texts.items()]
    return "".join(tags) + "\n</function>"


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
    "tags": _tags,
    "gemma": _gemma,
    "python": _python,
}

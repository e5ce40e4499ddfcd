"""Messages as callers give them, checked and put in the form that chat templates read."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.text.results import paired
from blockdraft.text.template import Message, Messages


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages that the assistant is to answer, and the tools that it may call."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None

    def surrounded(self, before: str = "", after: str = "") -> "Conversation":
        """With more paragraphs in the user's last turn."""
        messages = list(self.messages)
        last = max(n for n, message in enumerate(messages) if message["role"] == "user")
        content = "\n\n".join(filter(None, (before, messages[last]["content"], after)))
        messages[last] = messages[last] | {"content": content}
        return replace(self, messages=messages)


def check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple):
        raise BlockdraftError("a prompt must be a string or a list of messages")
    for message in messages:
        calls = message.get("tool_calls") if isinstance(message, Mapping) else None
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and isinstance(message.get("content"), str | None if calls else str)
        ):
            raise BlockdraftError('each message needs a "role" and a "content" that are strings')
        if calls and not (isinstance(calls, list | tuple) and all(map(names_a_function, calls))):
            raise BlockdraftError('each of tool_calls needs a "function" with a "name"; add them')
    if not any((message.get("content") or "").strip() for message in messages):
        raise BlockdraftError("the prompt is empty; give some text")


def names_a_function(call: object) -> bool:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)


def standard_form(messages: Messages, template_source: str) -> list[Message]:
    """Content is text, arguments are objects, results are in the order of their calls, and a
    developer's message is a system message."""
    short_ids, channels = "[TOOL_CALLS]" in template_source, "<|channel|>" in template_source
    return [*paired([_standard(message, short_ids, channels) for message in messages])]


def _standard(given: Message, short_ids: bool, channels: bool) -> Message:
    message = {**given, "content": given.get("content") or ""}
    if message["role"] == "developer":
        message["role"] = "system"
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_standard_call(call, short_ids) for call in calls]
    if short_ids and message["role"] == "tool":
        message["tool_call_id"] = _short_id(message.get("tool_call_id"))
    if channels and message["role"] == "assistant":
        # gpt-oss's template takes the text of each channel apart, and refuses their markup.
        if message["content"].startswith("<|channel|>"):
            message["content"] = message["content"].partition("<|channel|>final<|message|>")[2]
        if calls and message.get("reasoning_content") and not message["content"]:
            message["thinking"] = message["reasoning_content"]
    return message


def _standard_call(given: Mapping[str, Any], short_ids: bool) -> Mapping[str, Any]:
    call: Any = dict(given) if "function" in given else {"type": "function", "function": given}
    function = dict(call["function"])
    arguments = function.get("arguments", function.pop("parameters", None))  # As Llama 3 has them.
    call["function"] = {**function, "arguments": _arguments(arguments)}
    return {**call, **({"id": _short_id(call.get("id"))} if short_ids else {})}


def _arguments(given: Any) -> Any:
    """A call that was cut off stays in a client's history, and must not fail every later turn."""
    try:
        arguments = json.loads(given or "{}") if isinstance(given, str | None) else given
    except (ValueError, RecursionError):
        arguments = None
    return arguments if isinstance(arguments, Mapping) else {"invalid_arguments": given}


def _short_id(given: object) -> str:
    """Mistral's templates insist on nine letters or digits."""
    text = ascii(given)
    return text[1:-1] if len(text) == 11 else hashlib.sha256(text.encode()).hexdigest()[:9]

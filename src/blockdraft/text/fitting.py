"""Moving what a chat template would drop or refuse to where it keeps it.

Templates silently drop text: a second system message, earlier tool calls, a tool's result. So a
conversation is first rendered with a mark in place of each text, and is changed only as far as is
needed for every mark to come out.
"""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.text.template import ChatTemplate, Message, Messages

Variables = Mapping[str, Any]
_Rewrite = Callable[[Messages], Messages]

_MARK = "7301946{}5028"  # Digits pass through any filter.
_MARKS = re.compile(_MARK.format(r"(\d{7})"))
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n"
    '<tool_call>\n{{"name": NAME, "arguments": {{...}}}}\n</tool_call>'
)


def render_whole(template: ChatTemplate, messages: Messages, variables: Variables) -> str:
    """Render a conversation so that all of its messages, calls and tools reach the model."""
    if variables.get("tools"):
        messages, variables = _offer_tools(template, messages, variables)
    if len(messages) == 1 and messages[0]["role"] == "user":
        return template.render(messages, variables)

    marked, owners = _marked(messages)
    refusal: BlockdraftError | None = None
    tried: list[Messages] = []
    for plan in _plans(template.source):
        if (attempt := _rewritten(marked, plan)) in tried:
            continue
        tried.append(attempt)
        try:
            found = set(map(int, _MARKS.findall(template.render(attempt, variables))))
        except BlockdraftError as error:
            refusal = error
            continue
        if not (lost := [owner for mark, owner in enumerate(owners) if mark not in found]):
            return template.render(_rewritten(messages, plan), variables)
        refusal = BlockdraftError(
            f"the model's chat template leaves out a message with the role {lost[0]!r:.40}; "
            "give its text in a user message"
        )
    assert refusal
    raise refusal


def _marked(messages: Messages) -> tuple[Messages, list[str]]:
    """The messages with marks for their texts, and the role that each mark belongs to."""
    owners: list[str] = []

    def mark(role: str) -> str:
        owners.append(role)
        return _MARK.format(f"{len(owners) - 1:07}")

    def marked(message: Message) -> Message:
        role, content = message["role"], message["content"]
        switches = content if role == "system" else ""  # Such as SmolLM3's /system_override.
        copy = {**message, "content": switches + mark(role) if content.strip() else content}
        if "tool_calls" in message:
            copy["tool_calls"] = [
                {**call, "function": {**call["function"], "arguments": {"a": mark(role)}}}
                for call in message["tool_calls"]
            ]
        return copy

    return [*map(marked, messages)], owners


def lists_tools(template: ChatTemplate) -> bool:
    return _with_tools_listed(template, [], {"tools": []}) is not None


def _offer_tools(
    template: ChatTemplate, messages: Messages, variables: Variables
) -> tuple[Messages, Variables]:
    """The template lists the tools if it can. Otherwise the system message does."""
    system = [message for message in messages[:1] if message["role"] == "system"]
    if listed := _with_tools_listed(template, system, variables):
        return messages, listed
    listing = _TOOL_INSTRUCTIONS.format("\n".join(map(_json, variables["tools"])))
    first = _joined([*system, {"role": "system", "content": listing}])
    return [*first, *messages[len(system) :]], {**variables, "tools": None}


def _with_tools_listed(
    template: ChatTemplate, system: Messages, variables: Variables
) -> Variables | None:
    tools, mark = variables["tools"], _MARK.format(0)
    *completed, probe = map(_completed, [*tools, {"name": mark}])
    sample, others = [*system, {"role": "user", "content": "?"}], {**variables, "tools": None}
    # SmolLM3's templates have a name of their own for them, and not all of them take both.
    for name, offered in itertools.product(("tools", "xml_tools"), (tools, completed)):
        with suppress(BlockdraftError):
            if mark in template.render(sample, {**others, name: [*offered, probe]}):
                return {**others, name: offered}
    return None


def _completed(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the fields that are optional for clients, and that some templates need."""
    if not isinstance(function := tool.get("function", tool), Mapping):
        return tool
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in defaults.items() if not function.get(key)}
    return {"type": "function", "function": {**function, **missing}}


def _plans(source: str) -> list[Sequence[_Rewrite]]:
    """From no change at all to a conversation of alternating user and assistant text."""

    def calls_as_text(messages: Messages) -> Messages:
        return [_with_written_calls(m, source) if "tool_calls" in m else m for m in messages]

    for_tools: list[list[_Rewrite]] = [
        [],
        [_one_call_a_turn],
        [calls_as_text],
        [calls_as_text, _results_from_user, _joined],
    ]
    for_system: list[list[_Rewrite]] = [[], [_one_system], [_one_system, _system_from_user]]
    return [[*first, *then] for first, then in itertools.product(for_tools, for_system)]


def _rewritten(messages: Messages, plan: Sequence[_Rewrite]) -> Messages:
    for rewrite in plan:
        messages = rewrite(messages)
    return messages


def _joined(messages: Messages) -> Messages:
    """Neighbours of one role become one message."""
    runs = [[*run] for _, run in itertools.groupby(messages, lambda message: message["role"])]
    return [
        {**run[-1], "content": "\n\n".join(m["content"] for m in run if m["content"])}
        for run in runs
    ]


def _one_system(messages: Messages) -> Messages:
    system = [message for message in messages if message["role"] == "system"]
    return [*_joined(system), *(message for message in messages if message["role"] != "system")]


def _system_from_user(messages: Messages) -> Messages:
    if messages[0]["role"] != "system":
        return messages
    count = 1 + (len(messages) > 1 and messages[1]["role"] == "user")
    return [*_joined([{**m, "role": "user"} for m in messages[:count]]), *messages[count:]]


def _results_from_user(messages: Messages) -> Messages:
    def said(result: Message) -> Message:
        text = f"<tool_response>\n{result['content']}\n</tool_response>"
        return {"role": "user", "content": text}

    return [said(message) if message["role"] == "tool" else message for message in messages]


def _one_call_a_turn(messages: Messages) -> Messages:
    """Text beside calls gets a turn of its own, and each call is followed by its result."""
    turns: list[Message] = []
    waiting: dict[object, Message] = {}  # Calls whose results have not come yet, by id.
    for message in messages:
        if message["role"] == "tool" and waiting:
            given = str(message.get("tool_call_id"))
            turns += [waiting.pop(given if given in waiting else next(iter(waiting))), message]
            continue
        turns += waiting.values()
        waiting = {}
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if rest["content"].strip() or "tool_calls" not in message:
            turns.append(rest)
            rest = {"role": message["role"], "content": ""}
        for number, call in enumerate(message.get("tool_calls", ())):
            name = str(call.get("id"))
            waiting[number if name in waiting else name] = {**rest, "tool_calls": [call]}
            rest = {"role": message["role"], "content": ""}
    return [*turns, *waiting.values()]


def _with_written_calls(message: Message, source: str) -> Message:
    """As the model would have written them."""
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [{"name": each["name"], "arguments": each["arguments"]} for each in functions]
    opening = next((tag for tag in ("<|tool_call|>", "[TOOL_CALLS]") if tag in source), None)
    tagged = [f"<tool_call>\n{_json(call)}\n</tool_call>" for call in calls]
    texts = [message["content"], *([opening + _json(calls)] if opening else tagged)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, texts))}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)

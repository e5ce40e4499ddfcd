"""Putting what a chat template would drop or refuse in a form that it keeps.

Templates silently drop text: a second system message, earlier tool calls, a tool's result. So a
conversation is first rendered with a mark in place of each text, and is changed only as far as is
needed for every mark to come out. Nothing is moved to the front, where it would end the prefix that
the prompt shares with the last one.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.text.calls.offering import (
    as_own_turns,
    tool_instructions,
    with_tools_listed,
    with_written_calls,
)
from blockdraft.text.template import ChatTemplate, Message, Messages

Variables = Mapping[str, Any]
_Plan = Sequence[Callable[[Messages], Messages]]

_MARK = "7301946{}5028"  # Digits pass through any filter.
_MARKS = re.compile(_MARK.format(r"(\d{7})"))


def render_whole(template: ChatTemplate, messages: Messages, variables: Variables) -> str:
    """Render a conversation so that all of its messages, calls and tools reach the model."""
    if variables.get("tools"):
        messages, variables = _offer_tools(template, messages, variables)
    if len(messages) == 1 and messages[0]["role"] == "user":
        return template.render(messages, variables)

    roles = {message["role"] for message in messages[_count_first_system(messages) :]}
    if "system" in roles and not _keeps_late_system(template, variables):
        messages = _late_system_in_place(messages)

    marked, owners = _marked(messages)
    refusal: BlockdraftError | None = None
    for plan in _plans(marked, template):
        try:
            _check_marks(template.render(_rewritten(marked, plan), variables), owners)
        except BlockdraftError as error:
            refusal = error
        else:
            return template.render(_rewritten(messages, plan), variables)
    assert refusal
    raise refusal


def _check_marks(text: str, owners: Sequence[str]) -> None:
    found = set(map(int, _MARKS.findall(text)))
    if lost := [owner for mark, owner in enumerate(owners) if mark not in found]:
        raise BlockdraftError(
            f"the model's chat template leaves out a message with the role {lost[0]!r:.40}; "
            "give its text in a user message"
        )


def _keeps_late_system(template: ChatTemplate, variables: Variables) -> bool:
    """Whether system messages stay where they are, between any turns."""
    roles = ("system", "user", "system", "assistant", "system", "user")
    sample = [{"role": role, "content": _MARK.format(f"{n:07}")} for n, role in enumerate(roles)]
    with suppress(BlockdraftError):
        found = _MARKS.findall(template.render(sample, variables))
        return [*map(int, found)] == [*range(len(roles))]
    return False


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


def _offer_tools(
    template: ChatTemplate, messages: Messages, variables: Variables
) -> tuple[Messages, Variables]:
    """The template lists the tools if it can. Otherwise the system message does."""
    system = [message for message in messages[:1] if message["role"] == "system"]
    if listed := with_tools_listed(template, system, variables):
        return messages, listed
    listing = tool_instructions(template, variables)
    first = _joined([*system, {"role": "system", "content": listing}])
    return [first, *messages[len(system) :]], {**variables, "tools": None}


def _plans(messages: Messages, template: ChatTemplate) -> Iterator[_Plan]:
    """From no change at all to a conversation of alternating user and assistant text.

    Each rewrite mends one habit of templates, and touches only the messages that meet it. So one
    that a new message calls for leaves the earlier ones, and their place in a cache, as they were.
    """

    def calls_as_text(messages: Messages) -> Messages:
        return [with_written_calls(template, m) if "tool_calls" in m else m for m in messages]

    choices: list[list[_Plan]] = [
        [
            [],
            [partial(as_own_turns, template)],
            [_text_before_calls],
            [_one_call_a_turn],
            [_text_before_calls, _one_call_a_turn],
            [calls_as_text],
            [calls_as_text, _results_from_user],
        ],
        [[], [_one_first_system], [_one_first_system, _first_system_from_user]],
        [[], [_user_within_result]],
        [[], [_alternating]],
    ]
    return _distinct(messages, choices)


def _distinct(messages: Messages, choices: Sequence[Sequence[_Plan]]) -> Iterator[_Plan]:
    """One plan from each of `choices` in turn, but for those that come to the same."""
    if not choices:
        yield []
        return
    seen: list[Messages] = []
    for plan in choices[0]:
        if (result := _rewritten(messages, plan)) not in seen:
            seen.append(result)
            yield from ([*plan, *rest] for rest in _distinct(result, choices[1:]))


def _rewritten(messages: Messages, plan: _Plan) -> Messages:
    for rewrite in plan:
        messages = rewrite(messages)
    return messages


def _joined(messages: Messages) -> Message:
    return {**messages[0], "content": "\n\n".join(m["content"] for m in messages if m["content"])}


def _runs(messages: Messages, goes_on: Callable[[Message, Message], bool]) -> list[list[Message]]:
    """`goes_on` gets a run's first message, and the one that may join it."""
    runs: list[list[Message]] = []
    for message in messages:
        if runs and goes_on(runs[-1][0], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return runs


def _count_first_system(messages: Messages) -> int:
    return next((n for n, m in enumerate(messages) if m["role"] != "system"), len(messages))


def _one_first_system(messages: Messages) -> Messages:
    count = _count_first_system(messages)
    return [_joined(messages[:count]), *messages[count:]] if count else messages


def _first_system_from_user(messages: Messages) -> Messages:
    if messages[0]["role"] != "system":
        return messages
    count = 1 + (len(messages) > 1 and messages[1]["role"] == "user")
    return [{**_joined(messages[:count]), "role": "user"}, *messages[count:]]


def _late_system_in_place(messages: Messages) -> Messages:
    """Such a message joins the user's text or the result before it, or else the user's after it.

    As a turn of the user's it would make some templates drop the reasoning of all turns before.
    """

    def goes_on(first: Message, message: Message) -> bool:
        if message["role"] == "system":
            return bool(first["role"] != "assistant")
        return (first["role"], message["role"]) == ("system", "user")

    def labelled(message: Message) -> Message:
        if message["role"] != "system":
            return message
        return {"role": "user", "content": f"System message: {message['content']}"}

    count = _count_first_system(messages)
    rest = [m for m in messages[count:] if m["role"] != "system" or m["content"].strip()]
    runs = _runs(rest, goes_on)
    return [*messages[:count], *(_joined([*map(labelled, run)]) for run in runs)]


def _alternating(messages: Messages) -> Messages:
    def goes_on(first: Message, message: Message) -> bool:
        is_text = "tool_calls" not in first and "tool_calls" not in message
        return is_text and {first["role"], message["role"]} in ({"user"}, {"assistant"})

    return [*map(_joined, _runs(messages, goes_on))]


def _user_within_result(messages: Messages) -> Messages:
    """Mistral's templates let only the assistant speak after a result."""

    def joined(run: Messages) -> Message:
        return _joined([run[0], *({"content": f"User message: {m['content']}"} for m in run[1:])])

    runs = _runs(messages, lambda first, m: (first["role"], m["role"]) == ("tool", "user"))
    return [*map(joined, runs)]


def _results_from_user(messages: Messages) -> Messages:
    def said(results: Messages) -> Message:
        texts = [f"<tool_response>\n{result['content']}\n</tool_response>" for result in results]
        return {"role": "user", "content": "\n\n".join(texts)}

    runs = _runs(messages, lambda first, message: first["role"] == message["role"] == "tool")
    return [said(run) if run[0]["role"] == "tool" else run[0] for run in runs]


def _text_before_calls(messages: Messages) -> Messages:
    """Text beside calls gets a turn of its own."""
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            turns.append({key: value for key, value in message.items() if key != "tool_calls"})
            turns.append(_calling(message["tool_calls"]))
        else:
            turns.append(message)
    return turns


def _one_call_a_turn(messages: Messages) -> Messages:
    """Each call is followed by its result."""
    turns: list[Message] = []
    for first, *results in _runs(messages, lambda _, message: message["role"] == "tool"):
        calls = first.get("tool_calls", ())
        heads = [{**first, "tool_calls": calls[:1]} if calls else first]
        heads += [_calling([call]) for call in calls[1:]]
        turns += filter(None, itertools.chain(*itertools.zip_longest(heads, results)))
    return turns


def _calling(calls: Sequence[Any]) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": calls}

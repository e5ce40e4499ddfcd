"""Pairing tools' results with their calls.

Most templates write no ids, so the model takes the first result for the first call. Clients send
results in the order in which the tools finished.
"""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from blockdraft.text.template import Message, Messages

Call = Mapping[str, Any]

_MISSING = "No result has come for this call."


def paired(messages: Messages) -> Iterator[Message]:
    """With each turn's results right after it, in the order of its calls."""
    earlier: dict[str, Call] = {}
    turn: list[Message] = []
    for is_turn, run in groupby(messages, lambda message: message["role"] == "assistant"):
        if is_turn:
            turn = [*run]
            continue
        replies = [*run]
        calls = [call for message in turn for call in message.get("tool_calls", ())]
        results = [message for message in replies if message["role"] == "tool"]
        if results and turn:
            yield from _with_calls_last(turn, calls)
            yield from _in_order(calls, results, earlier)
            yield from (message for message in replies if message["role"] != "tool")
        else:
            yield from (*turn, *replies)
        earlier |= {str(call["id"]): call for call in calls if call.get("id")}
        turn = []
    yield from turn


def _with_calls_last(turn: Messages, calls: list[Call]) -> Messages:
    """Some clients send each call as a message of its own."""
    first = next((n for n, message in enumerate(turn) if "tool_calls" in message), len(turn))
    if len(rest := turn[first:]) < 2:
        return turn
    content = "\n".join(filter(None, (message["content"] for message in rest)))
    return [*turn[:first], {**rest[0], "content": content, "tool_calls": calls}]


def _in_order(calls: list[Call], results: Messages, earlier: Mapping[str, Call]) -> Messages:
    """A result whose id is unknown takes the first call that is left."""
    places: defaultdict[str, deque[int]] = defaultdict(deque)  # Ids may repeat.
    for place, call in enumerate(calls):
        places[str(call.get("id"))].append(place)
    placed: dict[int, Message] = {}
    unknown: deque[Message] = deque()
    late: list[Message] = []
    for result in results:
        if free := places[key := str(result.get("tool_call_id"))]:
            placed[free.popleft()] = result
        elif key in earlier:
            late.append(_naming_its_call(result, earlier[key]))
        else:
            unknown.append(result)
    ordered: list[Message] = []
    for place, call in enumerate(calls):
        if place in placed:
            ordered.append(placed.pop(place))
        elif unknown:
            ordered.append(unknown.popleft())
        elif placed or late:
            ordered.append({"role": "tool", "content": _MISSING, "tool_call_id": call.get("id")})
    return [*ordered, *unknown, *late]


def _naming_its_call(result: Message, call: Call) -> Message:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    written = json.dumps(arguments, ensure_ascii=False, default=str)[:200]
    return {**result, "content": f"For the earlier call {name}({written}):\n{result['content']}"}

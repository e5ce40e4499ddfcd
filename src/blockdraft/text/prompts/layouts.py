"""From a row in the layout of OpenAI, ShareGPT or Alpaca to a conversation."""

import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

MAX_ROW_CHARACTERS = 1 << 20
Message = dict[str, Any]

_CHATS = ("messages", "conversations", "conversation")
_TASKS = ("instruction", "prompt", "prompts", "question", "problem", "query", "turns")
_MATERIAL = ("context", "passage", "document", "documents", "article", "choices", "options")
PROMPT_FIELDS = (*_CHATS, *_TASKS, "input", "text")  # In order of preference.
SHARED_FIELDS = ("system", "system_prompt", "history", "tools", "functions", *_MATERIAL)
_ANSWERS = ("output", "response", "answer", "completion")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_KEPT_IN_MESSAGES = ("name", "tool_call_id", "reasoning_content", "thinking")
_CALLERS = ("function_call", "tool_call")
_SPELLINGS = {
    "system": (),
    "developer": (),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "bot", "model", *_CALLERS),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLES = {name: role for role, others in _SPELLINGS.items() for name in (role, *others)}


class Unusable(Exception):
    """A row cannot reach the model whole."""


@dataclass(frozen=True, slots=True)
class Conversation:
    """It awaits the assistant's turn."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    def surrounded(self, before: str = "", after: str = "") -> "Conversation":
        """With more paragraphs in the user's last turn."""
        messages = list(self.messages)
        last = max(n for n, message in enumerate(messages) if message["role"] == "user")
        content = "\n\n".join(filter(None, (before, messages[last]["content"], after)))
        messages[last] = messages[last] | {"content": content}
        return replace(self, messages=messages)


def field_name(header: object) -> str:
    return str(header).strip().strip('"').lower()


def conversation_in(row: Any, strays: Collection[str]) -> tuple[Conversation, list[str]]:
    """And the filled fields that are no part of it. `strays` are those that most rows lack."""
    row = row if isinstance(row, dict) else {"prompt": row}
    cells = _filled(row)  # Each is taken out as it is used.
    main = next((name for name in PROMPT_FIELDS if name in cells), None)
    if main is None:
        others = [name for name in row if field_name(name) not in SHARED_FIELDS] or [*row]
        if len(others) != 1 or (others[0] in strays and field_name(others[0]) not in PROMPT_FIELDS):
            raise Unusable("no field such as messages, prompt or instruction holds a prompt")
        main = field_name(others[0])
    value = cells.pop(main, "")
    if main == "turns" and isinstance(value, list):
        value, cells["the later turns"] = value[0], value[1:]
    turns = _list(value, main) if main in _CHATS or not isinstance(value, str) else [_user(value)]
    systems = [_text(cells.pop(name)) for name in ("system", "system_prompt") if name in cells]
    history = [x for turn in _list(cells.pop("history", []), "history") for x in _exchange(turn)]
    messages = [{"role": "system", "content": text} for text in systems]
    messages += map(_message, history + turns)
    while messages and messages[-1]["role"] == "assistant":  # The model writes its own answer.
        messages.pop()
    if not any(x["role"] == "user" and x["content"].strip() for x in messages):
        raise Unusable("the prompt is empty")

    tools = [x for name in ("tools", "functions") for x in _list(cells.pop(name, []), name)]
    conversation = Conversation(messages, [*map(_wrapped, tools)] or None)
    is_text = isinstance(value, str) and main not in _CHATS
    for name in (*_TASKS, "input", *_MATERIAL, "text") if is_text else _MATERIAL:
        if name in cells and not (name in ("text", "prompt") and _has_answer(name, value, cells)):
            text = _text(cells.pop(name))
            conversation = conversation.surrounded(after=text * (text != value))
    if sum(len(x["content"]) for x in conversation.messages) > MAX_ROW_CHARACTERS:
        raise Unusable(f"the prompt is over {MAX_ROW_CHARACTERS:,} characters")
    return conversation, [name for name, cell in cells.items() if cell != []]


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    cells = {}
    for key, value in fields.items():
        if value not in (None, "", []) and value == value:  # NaN is how pandas leaves a gap.
            if (name := field_name(key)) in cells and name in PROMPT_FIELDS + SHARED_FIELDS:
                raise Unusable(f"two fields are named {name}")
            if name in _MEDIA:
                raise Unusable(f"the model reads only text, and {name} is filled")
            cells[name] = value
    return cells


def _has_answer(name: str, prompt: str, cells: dict[str, Any]) -> bool:
    """Whether a field is the whole example written out, as Alpaca's `text` is."""
    answers = (_text(cells[answer]) for answer in _ANSWERS if answer in cells)
    return prompt in (text := _text(cells[name])) and any(answer in text for answer in answers)


def _user(text: Any) -> Message:
    return {"role": "user", "content": text}


def _exchange(turn: Any) -> list[Any]:
    is_pair = isinstance(turn, list) and len(turn) == 2
    return [_user(turn[0]), {"role": "assistant", "content": turn[1]}] if is_pair else [turn]


def _message(turn: Any) -> Message:
    cells = _filled(turn) if isinstance(turn, dict) else {}
    speaker = str(cells.get("role", cells.get("from"))).lower()
    content = cells.get("content", cells.get("value", ""))
    if speaker not in _ROLES:
        raise Unusable("a prompt is text, or messages from system, user, assistant or tool")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    calls = cells.get("tool_calls", cells.get("function_call", []))
    if speaker in _CALLERS:
        calls, content = content, ""
    if not isinstance(content, str):
        raise Unusable("a message's content must be text")
    message: Message = {"role": _ROLES[speaker], "content": content}
    if calls:
        message["tool_calls"] = [*map(_call, _list(calls, "a tool call"))]
    return message | {name: cells[name] for name in _KEPT_IN_MESSAGES if name in cells}


def _call(call: Any) -> dict[str, Any]:
    """Chat templates take the arguments as an object."""
    wrapped = _wrapped(call)
    function = dict(wrapped["function"])
    arguments = function.get("arguments") or function.pop("parameters", {})
    return wrapped | {"function": function | {"arguments": _parsed(arguments, "arguments")}}


def _wrapped(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Unusable("a tool or a call of one needs a name")
    return {"type": "function", "function": function} if function is tool else tool


def _list(value: Any, name: str) -> list[Any]:
    return value if isinstance(value := _parsed(value, name), list) else [value]


def _parsed(value: Any, name: str) -> Any:
    """A table's cell holds a structure as JSON, and so do some data sets."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Unusable(f"{name} is not JSON") from error


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)

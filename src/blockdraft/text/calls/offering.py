"""Which format a chat template's model calls tools in, and getting the tools into its prompt.

The instructions, the earlier calls and the parser all follow `call_format`, so they agree.
"""

import itertools
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.text.calls.formats import CALL_FORMATS, GLM_4, HERMES, CallFormat
from blockdraft.text.calls.writing import as_json, write_calls
from blockdraft.text.template import ChatTemplate, Message, Messages

Variables = Mapping[str, Any]

_NAME, _VALUE = "7301946", "5028317"  # Digits pass through any filter.
_QUESTION = {"role": "user", "content": "?"}
_INSTRUCTIONS = "You can call these functions:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n{}"


@lru_cache(maxsize=8)
def call_format(template: ChatTemplate) -> CallFormat | None:
    """None if the model has a format of its own that is not known.

    Many formats share a tag, so a template that writes calls is judged by how it writes one.
    """
    forms = [form for sign, form in CALL_FORMATS.items() if sign in template.source]
    if _VALUE in (sample := _sample_call(template)):
        return next((form for form in forms if re.search(form.head(_NAME), sample)), None)
    if forms:
        return forms[0]
    return None if with_tools_listed(template, [], {"tools": []}) else HERMES


def with_tools_listed(
    template: ChatTemplate, system: Messages, variables: Variables
) -> Variables | None:
    """The variables that make the template list the tools, if any do."""
    tools = variables["tools"]
    *completed, probe = map(_completed, [*tools, {"name": _NAME}])
    sample, others = [*system, _QUESTION], {**variables, "tools": None}
    # SmolLM3's templates have a name of their own for them, and not all of them take both.
    for name, offered in itertools.product(("tools", "xml_tools"), (tools, completed)):
        with suppress(BlockdraftError):
            if _NAME in template.render(sample, {**others, name: [*offered, probe]}):
                return {**others, name: offered}
    return None


def tool_instructions(template: ChatTemplate, variables: Variables) -> str:
    """For the system message, where the template does not list the tools."""
    example = write_calls(call_format(template) or HERMES, [("NAME", {"PARAMETER": "VALUE"})])
    return _INSTRUCTIONS.format("\n".join(map(as_json, variables["tools"])), example)


def with_written_calls(template: ChatTemplate, message: Message) -> Message:
    """The message with its calls in its text, as the model would have written them."""
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [(function["name"], function["arguments"]) for function in functions]
    texts = [message["content"], write_calls(call_format(template) or HERMES, calls)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, texts))}


def as_own_turns(template: ChatTemplate, messages: Messages) -> Messages:
    """GLM-4's template takes each call as a turn with `metadata`, and results as observations."""
    if call_format(template) is not GLM_4 or "metadata" not in template.source:
        return messages
    turns: list[Message] = []
    for message in messages:
        role = "observation" if message["role"] == "tool" else message["role"]
        if message["content"].strip() or "tool_calls" not in message:
            turns.append({"role": role, "content": message["content"]})
        for function in (call["function"] for call in message.get("tool_calls", ())):
            arguments = as_json(function["arguments"])
            turns.append({"role": role, "metadata": function["name"], "content": arguments})
    return turns


def _sample_call(template: ChatTemplate) -> str:
    """A conversation that ends in a call, if the template takes one."""
    variables = {"tools": [_completed({"name": _NAME})], "add_generation_prompt": False}
    answer = {"role": "assistant", "content": "", "reasoning_content": ""}
    for arguments in ({"a": _VALUE}, as_json({"a": _VALUE})):
        function = {"name": _NAME, "arguments": arguments}
        call = {"id": "a" * 9, "type": "function", "function": function}
        with suppress(BlockdraftError):
            return template.render([_QUESTION, answer | {"tool_calls": [call]}], variables)
    return ""


def _completed(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """With the fields that are optional for clients, and that some templates need."""
    if not isinstance(function := tool.get("function", tool), Mapping):
        return tool
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    missing = {key: value for key, value in defaults.items() if not function.get(key)}
    return {"type": "function", "function": {**_with_defaults_as_text(function), **missing}}


def _with_defaults_as_text(node: Any) -> Any:
    """gpt-oss's template joins a choice's default to a string, whatever its type."""
    if not isinstance(node, Mapping):
        return node
    copy = {key: _with_defaults_as_text(value) for key, value in node.items()}
    is_choice = any(isinstance(node.get(key), list) for key in ("enum", "oneOf"))
    if is_choice and not isinstance(node.get("default", ""), str):
        copy["default"] = as_json(node["default"])
    return copy

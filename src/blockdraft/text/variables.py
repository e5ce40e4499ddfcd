"""What a chat template is told beside the messages: tools, whether to think, and anything else."""

from collections.abc import Mapping, Sequence
from typing import Any

from blockdraft.errors import BlockdraftError

_RESERVED = ("messages", "tools", "add_generation_prompt")
_NO_EFFORT = ("none", "minimal")


def template_variables(
    source: str,
    tools: Sequence[Mapping[str, Any]] | None,
    thinking: bool | None,
    reasoning_effort: str | None,
    arguments: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """`source` is the template's, and empty if there is none to tell."""
    if not isinstance(arguments, Mapping | None):
        raise BlockdraftError("the chat template's arguments must be a dictionary")
    variables = {key: value for key, value in (arguments or {}).items() if value is not None}
    if reserved := [name for name in _RESERVED if name in variables]:
        raise BlockdraftError(f"{reserved[0]} cannot be a chat template's argument; drop it")
    if not source and (tools or variables.keys() - {"enable_thinking"}):
        subject = "tools" if tools else "template arguments"
        raise BlockdraftError(f"{subject} need a chat template; drop them")

    has_switch = "enable_thinking" in source
    if thinking is not None and not has_switch and (thinking or "think" in source):
        raise BlockdraftError(
            "this model's chat template has no switch for thinking; drop that option"
        )
    thinking = variables.get("enable_thinking") if thinking is None else thinking
    if reasoning_effort == "none" and thinking:
        raise BlockdraftError("reasoning_effort is none, but thinking is on; drop one")
    if reasoning_effort:
        little = reasoning_effort in _NO_EFFORT
        if thinking is None and has_switch:
            thinking = not little
        if not (little and has_switch):  # gpt-oss always thinks, and knows no level under low.
            variables.setdefault("reasoning_effort", "low" if little else reasoning_effort)
    if thinking is not None:
        variables["enable_thinking"] = thinking
    return variables | {"tools": tools or None}

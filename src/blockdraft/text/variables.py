"""What a chat template is told beside the messages: tools, whether to think, and anything else."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.text.template import ChatTemplate

_RESERVED = ("messages", "tools", "add_generation_prompt")
_NO_EFFORT = ("none", "minimal")
_EFFORTS = ("no_think", "none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra")
_COMMON_EFFORTS = ("low", "medium", "high")


def template_variables(
    template: ChatTemplate | None,
    tools: Sequence[Mapping[str, Any]] | None,
    thinking: bool | None,
    reasoning_effort: str | None,
    arguments: Mapping[str, Any] | None,
) -> dict[str, Any]:
    source = template.source if template else ""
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
    little = reasoning_effort in _NO_EFFORT
    if reasoning_effort and thinking is None and has_switch:
        thinking = not little
    if thinking is not None:
        variables["enable_thinking"] = thinking
    if template and reasoning_effort and not (little and has_switch):
        effort = _nearest_effort(template, reasoning_effort, variables)
        variables.setdefault("reasoning_effort", effort)
    return variables | {"tools": tools or None}


def _nearest_effort(template: ChatTemplate, wanted: str, variables: Mapping[str, Any]) -> str:
    """Of the levels that the model knows; of two, the higher.

    Some templates refuse other levels. Some, such as gpt-oss's, print any word that they are given,
    so an uncommon level counts only if the template names it.
    """
    if wanted not in _EFFORTS or "reasoning_effort" not in template.source:
        return wanted
    place = _EFFORTS.index(wanted)
    for _, effort in sorted(enumerate(_EFFORTS), key=lambda x: (abs(x[0] - place), -x[0])):
        if effort in _COMMON_EFFORTS or re.search(f"['\"]{effort}['\"]", template.source):
            with suppress(BlockdraftError):
                sample = [{"role": "user", "content": "?"}]
                template.render(sample, {**variables, "reasoning_effort": effort})
                return effort
    return wanted

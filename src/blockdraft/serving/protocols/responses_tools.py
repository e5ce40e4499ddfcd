"""The tools of /v1/responses, each as the plain function that a chat template can list."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from blockdraft.serving.protocols.conversation import (
    Function,
    Mode,
    WebSearch,
    any_web_search,
    joined,
)
from blockdraft.serving.protocols.validation import ByType, Fields, Toolbox
from blockdraft.serving.reply import Json


class FunctionTool(Function):
    HARMLESS = frozenset(["defer_loading", "output_schema"])
    type: Literal["function"]


class AnyText(Fields):
    type: Literal["text"]


class Grammar(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Fields):
    """It takes a text, which the model writes as a function's one argument."""

    HARMLESS = frozenset(["defer_loading"])
    type: Literal["custom"]
    name: str = Field(min_length=1)
    description: str | None = None
    format: Annotated[AnyText | Grammar, ByType] | None = None

    def function(self) -> Function:
        text = "The tool's whole input, as plain text."
        if isinstance(self.format, Grammar):
            kind = "Lark grammar" if self.format.syntax == "lark" else "regular expression"
            text += f" It must match this {kind}:\n{self.format.definition}"
        properties = {"input": {"type": "string", "description": text}}
        parameters = {"type": "object", "properties": properties, "required": ["input"]}
        return Function(name=self.name, description=self.description, parameters=parameters)


OwnTool = FunctionTool | CustomTool  # One that the client runs.


class Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Toolbox[Annotated[OwnTool, ByType]]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Mode = "auto"
    tools: Toolbox[Annotated[OwnTool, ByType]]


Tool = Annotated[OwnTool | Namespace | WebSearch, ByType, BeforeValidator(any_web_search)]


class Offered(NamedTuple):
    function: Function  # As the model sees it.
    identity: Json  # As the client knows it: the fields of a call's item.


def offered(tools: Iterable[Tool]) -> Iterator[Offered]:
    """Templates know no groups, so a group's name opens each member's, and its description opens
    the first member's."""
    for tool in tools:
        if isinstance(tool, FunctionTool):
            yield Offered(tool, {"type": "function_call", "name": tool.name})
        elif isinstance(tool, CustomTool):
            yield Offered(tool.function(), {"type": "custom_tool_call", "name": tool.name})
        elif isinstance(tool, Namespace):
            for index, (function, identity) in enumerate(offered(tool.tools)):
                texts = filter(None, [None if index else tool.description, function.description])
                name = full_name(tool.name, function.name)
                changes = {"name": name, "description": joined(texts) or None}
                yield Offered(
                    function.model_copy(update=changes), identity | {"namespace": tool.name}
                )


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name

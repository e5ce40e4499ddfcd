"""What the three chat protocols share: tools, an answer's format, and template settings."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, Protocol

from pydantic import Field

from blockdraft.api.options import Options
from blockdraft.serving.errors import ApiError
from blockdraft.serving.protocols.fields import Body
from blockdraft.serving.protocols.thinking import ThinkingFields
from blockdraft.serving.protocols.validation import Fields, Items, agreed
from blockdraft.serving.reply import Json
from blockdraft.serving.task import Task
from blockdraft.serving.tools import Tools
from blockdraft.text.schema import Schema

Mode = Literal["none", "auto", "required"]
# Of a message in the chat route's shape. The other routes would lose them.
CHAT_MESSAGE_FIELDS: Json = dict.fromkeys(["tool_calls", "reasoning_content", "images"], ("", []))

_ANY_OBJECT: Json = {"type": "object"}
# Claude Code opens its system prompt with this, and changes it in every request.
_BILLING = re.compile(r"x-anthropic-billing-header:(?: *\w+=[^;\n]*;?)*\s*")


class Text(Fields):
    HARMLESS = frozenset(["cache_control", "citations", "parsed_output"])
    type: Literal["text"]
    text: str


class Attachment(Fields):
    """In a tool's result. A client keeps it in its history, so a refusal would end the session."""

    type: Literal[
        "image", "image_url", "input_image", "document", "file", "input_file", "input_audio"
    ]

    @property
    def text(self) -> str:
        kind = "an image" if "image" in self.type else "a file"
        return f"[The tool returned {kind} here. You cannot see it: you read only text.]"

    def unknown_fields(self) -> Iterator[str]:
        yield self.type


class WebSearch(Fields):
    """Agents offer this tool unasked. It would run on the server, so the model is not shown it."""

    type: Literal["web_search"]

    def unknown_fields(self) -> Iterator[str]:
        yield self.type


def any_web_search(tool: Any) -> Any:
    """Its type may end in a date, or in `_preview`."""
    is_search = isinstance(tool, dict) and str(tool.get("type")).startswith("web_search")
    return tool | {"type": "web_search"} if is_search else tool


class Function(Fields):
    LACKING = dict.fromkeys(["parameters", "input_schema"], ())  # The one that is another API's.
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def definition(self) -> Json:
        """As chat templates take it."""
        given = {name: getattr(self, name) for name in Function.model_fields}
        function = {name: value for name, value in given.items() if value is not None}
        return {"type": "function", "function": function}


class Offer:
    """The tools that the prompt lists, and what the answer may do with them."""

    def __init__(
        self,
        functions: Sequence[Function],
        mode: Mode = "auto",
        allowed: Collection[str] | None = None,
        *,
        parallel: bool = True,
    ) -> None:
        listed = [] if mode == "none" else functions
        usable = [x for x in listed if allowed is None or x.name in allowed]
        if len({x.name for x in listed}) < len(listed):
            raise ApiError(400, "two tools have the same name; rename one", "tools")
        if len(usable) < len(set(allowed or ())) or (mode == "required" and not usable):
            raise ApiError(
                400, "tool_choice needs a function that is in tools; add it", "tool_choice"
            )
        self.definitions = [function.definition() for function in listed]
        self.tools = Tools(
            schemas={function.name: function.parameters for function in usable},
            strict=frozenset(function.name for function in usable if function.strict),
            required=mode == "required",
            parallel=parallel,
        )


class Format(Fields):
    """A schema is always enforced. `strict` only refuses one that would be so in part."""

    HARMLESS = frozenset(["name", "description"])
    strict: bool | None = None
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    definition: Json | None = Field(default=None, alias="schema")

    def required_schema(self, param: str) -> Json | None:
        if self.type == "text" and self.definition is not None:
            raise ApiError(400, f"a schema in {param} needs the type json_schema; set it", param)
        if self.type == "json_schema" and self.definition is None:
            raise ApiError(400, f"{param} lacks its schema; add it", param)
        if self.strict and self.definition:
            Schema(self.definition).require_enforceable()
        return None if self.type == "text" else self.definition or _ANY_OBJECT


class ResponseFormat(Format):
    json_schema: Format | None = None

    def required_schema(self, param: str) -> Json | None:
        if self.json_schema and self.type != "json_schema":
            raise ApiError(400, "a json_schema needs the type json_schema; set it", param)
        return Format.required_schema(self.json_schema or self, param)


class TextSettings(Fields):
    format: Format = Format(type="text")


class OutputSettings(Fields):
    effort: str | None = None
    format: Format | None = None


class Conversation(ThinkingFields, Body):
    """Proxies and frameworks mix the three APIs' settings, so each route takes them all."""

    system: Items[Text] | str = ""
    instructions: str | None = None
    response_format: ResponseFormat | None = None
    text: TextSettings = TextSettings()
    output_config: OutputSettings = OutputSettings()
    output_format: Format | None = None  # The older place of output_config.format.
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field({})

    def _chat(
        self, messages: Sequence[Json], offer: Offer, options: Options, choices: int = 1
    ) -> Task:
        """`messages` are in the shape of OpenAI's chat route, with text for content."""
        texts = filter(None, [text_of(self.system), self.instructions])
        system = [{"role": "system", "content": text} for text in texts]
        common = Options(
            tools=offer.definitions or None,
            reasoning_effort=self._effort(self.output_config.effort),
            chat_template_kwargs=self.chat_template_kwargs,
        )
        task = self._task(
            [[*_without_billing([*system, *messages])]],
            common | options,
            choices=choices,
            tools=offer.tools,
            json_schema=self._schema(),
            thinking_budget=self._thinking_budget(),
        )
        if self.ignore_eos and (task.json_schema is not None or task.tools.required):
            raise ApiError(
                400,
                "ignore_eos cannot be combined with a schema or a forced tool call; drop it",
                "ignore_eos",
            )
        return task

    def _schema(self) -> Json | None:
        formats = {
            "response_format": self.response_format,
            "text.format": self.text.format,
            "output_config.format": self.output_config.format,
            "output_format": self.output_format,
        }
        schemas = {name: each and each.required_schema(name) for name, each in formats.items()}
        if self.json_schema is not None:
            schemas = {"json_schema": self.json_schema or _ANY_OBJECT} | schemas
        exact = agreed({name: each for name, each in schemas.items() if each != _ANY_OBJECT})
        return exact or (_ANY_OBJECT if _ANY_OBJECT in schemas.values() else None)


def _without_billing(messages: Iterable[Json]) -> Iterator[Json]:
    for message in messages:
        if message["role"] != "system" or not (header := _BILLING.match(message["content"])):
            yield message
        elif rest := message["content"][header.end() :]:
            yield message | {"content": rest}


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


def text_of(content: Sequence[_HasText] | str) -> str:
    return content if isinstance(content, str) else joined(part.text for part in content)


def joined(texts: Iterable[str]) -> str:
    return "\n".join(texts)


def extend(message: Json, key: str, text: str) -> None:
    message[key] = joined(filter(None, [message.get(key), text]))


def tool_call(call_id: str | None, name: str, arguments: str | Json) -> Json:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else {"id": call_id} | call

"""What the three chat protocols share: tools, an answer's format, and template settings."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal

from pydantic import Field

from blockdraft.api.options import Options
from blockdraft.serving.errors import ApiError
from blockdraft.serving.protocols.fields import Body
from blockdraft.serving.protocols.validation import Fields
from blockdraft.serving.reply import Json
from blockdraft.serving.task import Task
from blockdraft.serving.tools import Tools

Mode = Literal["none", "auto", "required"]


class Function(Fields):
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
            raise ApiError(400, "tool_choice needs a tool that is in tools; add it", "tool_choice")
        self.definitions = [function.definition() for function in listed]
        self.tools = Tools(
            schemas={function.name: function.parameters for function in usable},
            strict=frozenset(function.name for function in usable if function.strict),
            required=mode == "required",
            parallel=parallel,
        )


class Format(Fields):
    """Whatever `strict` says, a schema is enforced."""

    HARMLESS = frozenset(["name", "description", "strict"])
    type: Literal["text", "json_object", "json_schema"] = "json_schema"
    definition: Json | None = Field(default=None, alias="schema")

    def required_schema(self, param: str) -> Json | None:
        if self.type == "text" and self.definition is not None:
            raise ApiError(400, f"a schema in {param} needs the type json_schema; set it", param)
        if self.type == "json_schema" and self.definition is None:
            raise ApiError(400, f"{param} lacks its schema; add it", param)
        return None if self.type == "text" else self.definition or {"type": "object"}


class Conversation(Body):
    chat_template_kwargs: Json = Field({})

    def _chat(
        self,
        messages: Sequence[Json],
        offer: Offer,
        options: Options,
        *limits: int | None,
        **more: Any,
    ) -> Task:
        """`messages` are in the shape of OpenAI's chat route, with text for content."""
        common = Options(
            tools=offer.definitions or None, chat_template_kwargs=self.chat_template_kwargs
        )
        task = self._task([messages], common | options, *limits, tools=offer.tools, **more)
        if self.ignore_eos and (task.json_schema is not None or task.tools.required):
            raise ApiError(
                400,
                "ignore_eos cannot be combined with a schema or a forced tool call; drop it",
                "ignore_eos",
            )
        return task


def joined(texts: Iterable[str]) -> str:
    return "\n".join(texts)


def extend(message: Json, key: str, text: str) -> None:
    message[key] = joined(filter(None, [message.get(key), text]))


def tool_call(call_id: str | None, name: str, arguments: str | Json) -> Json:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else {"id": call_id} | call

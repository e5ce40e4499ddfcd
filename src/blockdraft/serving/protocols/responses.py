"""OpenAI's /v1/responses, without stored state: each request brings its whole conversation."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from blockdraft.api.loading import Model
from blockdraft.api.options import Options
from blockdraft.serving.answers import Answer
from blockdraft.serving.errors import ApiError
from blockdraft.serving.protocols.conversation import (
    Conversation,
    Format,
    Function,
    Mode,
    Offer,
    extend,
    joined,
    tool_call,
)
from blockdraft.serving.protocols.fields import Length
from blockdraft.serving.protocols.responses_reply import ResponsesReply
from blockdraft.serving.protocols.validation import ByType, Fields, Items, Toolbox, Turns
from blockdraft.serving.reply import Json, Reply
from blockdraft.serving.task import Task

_STORED = ("previous_response_id", "conversation", "prompt", "background")


class _Returned(Fields):
    """Clients send the output back as they got it."""

    HARMLESS = frozenset(
        ["id", "status", "phase", "annotations", "logprobs", "parsed", "parsed_arguments"]
    )


class Text(_Returned):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(_Returned):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = Items[Annotated[Text | Refusal, ByType]] | str


class Message(_Returned):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class Reasoning(_Returned):
    HARMLESS = _Returned.HARMLESS | {"encrypted_content"}
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""


class FunctionCall(_Returned):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""


class FunctionOutput(_Returned):
    type: Literal["function_call_output"]
    call_id: str
    output: Content = ""


def _typed(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


Item = Annotated[
    Message | Reasoning | FunctionCall | FunctionOutput, ByType, BeforeValidator(_typed)
]


class FunctionTool(Function):
    HARMLESS = frozenset(["defer_loading", "output_schema"])
    type: Literal["function"]


class Namespace(Fields):
    """A group of functions. Templates know no groups, so the model sees `group__function`."""

    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Toolbox[FunctionTool]

    def functions(self) -> Iterator[Function]:
        """The first one's description begins with the group's."""
        for index, tool in enumerate(self.tools):
            texts = filter(None, [None if index else self.description, tool.description])
            name = _full_name(self.name, tool.name)
            yield tool.model_copy(update={"name": name, "description": joined(texts) or None})


class WebSearch(Fields):
    """Codex always lists this tool, by default without web access. That form is ignored."""

    type: Literal["web_search"]
    external_web_access: bool = True

    def unknown_fields(self) -> Iterator[str]:
        if self.external_web_access:
            raise ApiError(400, "the web_search tool is not supported; drop it", "tools")
        yield self.type


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Mode = "auto"
    tools: Toolbox[FunctionTool]


class TextSettings(Fields):
    format: Format = Format(type="text")


class ReasoningSettings(Fields):
    HARMLESS = frozenset(["summary", "generate_summary", "context"])
    effort: str | None = None


class ResponsesBody(Conversation):
    HARMLESS = Conversation.HARMLESS | {"stream_options", "truncation", "max_tool_calls"}
    LACKING = Conversation.LACKING | dict.fromkeys((*_STORED, "top_logprobs"), (False,))

    input: Turns[Item] | str
    instructions: str | None = None
    max_output_tokens: Length | None = None
    tools: Toolbox[Annotated[FunctionTool | Namespace | WebSearch, ByType]] = Field([])
    tool_choice: Mode | Annotated[FunctionTool | AllowedTools, ByType] = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Items[str] = Field([])
    metadata: Json = Field({})

    def task(self) -> Task:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "this route has no logprobs; use /v1/chat/completions", "include")
        return self._chat(
            self._messages(),
            self._offer(),
            Options(reasoning_effort=self.reasoning.effort),
            self.max_output_tokens,
            json_schema=self.text.format.required_schema("text.format"),
        )

    def reply(self, model: Model, answers: Sequence[Answer]) -> Reply:
        plain = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        nested = {"tools", "tool_choice", "text", "reasoning"}
        settings = self.model_dump(include=plain)
        settings |= self.model_dump(include=nested, by_alias=True, exclude_none=True)
        names = {
            _full_name(group.name, tool.name): {"name": tool.name, "namespace": group.name}
            for group in self.tools
            if isinstance(group, Namespace)
            for tool in group.tools
        }
        return ResponsesReply(model, answers, settings, names)

    def _lacks(self, name: str) -> ApiError:
        if name not in _STORED:
            return super()._lacks(name)
        cause = f"{name} needs stored state, which this server does not keep"
        return ApiError(400, f"{cause}; drop it, and send the whole conversation as input", name)

    def _offer(self) -> Offer:
        functions: list[Function] = []
        for tool in self.tools:
            if isinstance(tool, Namespace):
                functions += tool.functions()
            elif isinstance(tool, FunctionTool):
                functions.append(tool)
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, FunctionTool):
            return Offer(functions, "required", [choice.name], parallel=False)
        if isinstance(choice, AllowedTools):
            return Offer(functions, choice.mode, [x.name for x in choice.tools], parallel=parallel)
        return Offer(functions, choice, parallel=parallel)

    def _messages(self) -> list[Json]:
        """A run of reasoning, text and calls is one turn of the assistant."""
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [*messages, {"role": "user", "content": self.input}]
        for item in self.input:
            if isinstance(item, FunctionOutput):
                output = _text(item.output)
                messages.append({"role": "tool", "content": output, "tool_call_id": item.call_id})
                continue
            if isinstance(item, Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": _text(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            turn = messages[-1]
            if isinstance(item, FunctionCall):
                name = _full_name(item.namespace, item.name)
                turn.setdefault("tool_calls", []).append(
                    tool_call(item.call_id, name, item.arguments)
                )
            elif isinstance(item, Reasoning):
                extend(turn, "reasoning_content", _text(item.content or item.summary))
            else:
                extend(turn, "content", _text(item.content))
        return messages


def _text(content: Content) -> str:
    return content if isinstance(content, str) else joined(part.text for part in content)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name

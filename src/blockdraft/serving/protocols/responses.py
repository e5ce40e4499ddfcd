"""OpenAI's /v1/responses, without stored state: each request brings its whole conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from blockdraft.api.loading import Model
from blockdraft.api.options import Options
from blockdraft.serving.answers import Answer
from blockdraft.serving.errors import ApiError
from blockdraft.serving.protocols.conversation import (
    CHAT_MESSAGE_FIELDS,
    Attachment,
    Conversation,
    Mode,
    Offer,
    extend,
    text_of,
    tool_call,
)
from blockdraft.serving.protocols.responses_reply import ResponsesReply
from blockdraft.serving.protocols.responses_tools import (
    AllowedTools,
    OwnTool,
    Tool,
    full_name,
    offered,
)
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
    LACKING = CHAT_MESSAGE_FIELDS
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""


class Reasoning(_Returned):
    HARMLESS = _Returned.HARMLESS | {"encrypted_content"}
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = ""


class _Call(_Returned):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str = ""


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str = ""

    @property
    def arguments(self) -> Json:
        return {"input": self.input}


class CallOutput(_Returned):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Items[Annotated[Text | Attachment, ByType]] | str = ""


class WebSearchCall(_Returned):
    """From a session that began on another server. It holds no results, so it is left out."""

    HARMLESS = _Returned.HARMLESS | {"action"}
    type: Literal["web_search_call"]


def _typed(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


Item = Annotated[
    Message | Reasoning | FunctionCall | CustomCall | CallOutput | WebSearchCall,
    ByType,
    BeforeValidator(_typed),
]


class ResponsesBody(Conversation):
    HARMLESS = Conversation.HARMLESS | {"stream_options", "truncation", "max_tool_calls"}

    input: Turns[Item] | str
    tools: Toolbox[Tool] = Field([])
    tool_choice: Mode | Annotated[OwnTool | AllowedTools, ByType] = "auto"
    include: Items[str] = Field([])
    metadata: Json = Field({})

    def task(self) -> Task:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "this route has no logprobs; use /v1/chat/completions", "include")
        return self._chat(self._messages(), self._offer(), Options())

    def reply(self, model: Model, answers: Sequence[Answer]) -> Reply:
        plain = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        nested = {"tools", "tool_choice", "text", "reasoning"}
        settings = self.model_dump(include=plain)
        settings |= self.model_dump(include=nested, by_alias=True, exclude_none=True)
        identities = {each.function.name: each.identity for each in offered(self.tools)}
        return ResponsesReply(model, answers, settings, identities)

    def _lacks(self, name: str) -> ApiError:
        if name not in _STORED:
            return super()._lacks(name)
        cause = f"{name} needs stored state, which this server does not keep"
        return ApiError(400, f"{cause}; drop it, and send the whole conversation as input", name)

    def _offer(self) -> Offer:
        functions = [each.function for each in offered(self.tools)]
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, OwnTool):
            return Offer(functions, "required", [choice.name], parallel=False)
        if isinstance(choice, AllowedTools):
            return Offer(functions, choice.mode, [x.name for x in choice.tools], parallel=parallel)
        return Offer(functions, choice, parallel=parallel)

    def _messages(self) -> list[Json]:
        """A run of reasoning, text and calls is one turn of the assistant."""
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        messages: list[Json] = []
        for item in self.input:
            if isinstance(item, WebSearchCall):
                continue
            if isinstance(item, CallOutput):
                output = text_of(item.output)
                messages.append({"role": "tool", "content": output, "tool_call_id": item.call_id})
                continue
            if isinstance(item, Message) and item.role != "assistant":
                messages.append({"role": item.role, "content": text_of(item.content)})
                continue
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            turn = messages[-1]
            if isinstance(item, FunctionCall | CustomCall):
                name = full_name(item.namespace, item.name)
                turn.setdefault("tool_calls", []).append(
                    tool_call(item.call_id, name, item.arguments)
                )
            elif isinstance(item, Reasoning):
                extend(turn, "reasoning_content", text_of(item.content or item.summary))
            else:
                extend(turn, "content", text_of(item.content))
        return messages

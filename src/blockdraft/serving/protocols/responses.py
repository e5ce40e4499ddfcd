"""OpenAI's /v1/responses, without stored state: each request brings its whole conversation."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from blockdraft.api.loading import Model
from blockdraft.api.options import Options
from blockdraft.serving.answers import Answer, Part, Update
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
from blockdraft.serving.protocols.validation import ByType, Fields, Items, Toolbox, Turns
from blockdraft.serving.reply import Json, Reply, Usage, named_event
from blockdraft.serving.task import Task

_STORED = ("previous_response_id", "conversation", "prompt", "background")
_TEXT_EVENTS = {"content": "response.output_text", "reasoning": "response.reasoning_text"}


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
    """Codex offers this unasked, but without access to the web. That one is left out."""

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
        return ResponsesReply(self, model, answers)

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


class ResponsesReply(Reply):
    def __init__(self, body: ResponsesBody, model: Model, answers: Sequence[Answer]) -> None:
        super().__init__(model, answers)
        self._body, (self._answer,), self._numbers = body, answers, itertools.count()
        self._names = {
            _full_name(group.name, tool.name): {"name": tool.name, "namespace": group.name}
            for group in body.tools
            if isinstance(group, Namespace)
            for tool in group.tools
        }

    def whole(self) -> Json:
        usage = Usage.of(self.answers)
        return self._response("incomplete" if self._is_cut else "completed") | {
            "output": [self._item(part, done=True) for part in self._answer.parts],
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }

    def opening(self) -> Iterator[str]:
        for name in ("response.created", "response.in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def update(self, update: Update) -> Iterator[str]:
        for kind, part, text in update.events:
            item = self._item(part, done=kind == "close")
            if kind == "open":
                yield self._event("response.output_item.added", output_index=part.index, item=item)
            place: Json = {"item_id": item["id"], "output_index": part.index}
            events = self._call_events if part.kind == "call" else self._text_events
            yield from events(kind, part, text, place)
            if kind == "close":
                yield self._event("response.output_item.done", output_index=part.index, item=item)

    def closing(self) -> Iterator[str]:
        response = self.whole()
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> Iterator[str]:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        yield self._event("response.failed", response=response)

    @property
    def _is_cut(self) -> bool:
        completion = self._answer.completion
        return completion is not None and completion.finish_reason == "length"

    def _call_events(self, kind: str, part: Part, text: str, place: Json) -> Iterator[str]:
        name = "response.function_call_arguments"
        if kind == "delta":
            yield self._event(f"{name}.delta", **place, delta=text)
        elif kind == "close":
            yield self._event(f"{name}.done", **place, name=part.name, arguments=part.text)

    def _text_events(self, kind: str, part: Part, text: str, place: Json) -> Iterator[str]:
        name, place = _TEXT_EVENTS[part.kind], place | {"content_index": 0}
        scores: Json = {"logprobs": []} if part.kind == "content" else {}
        if kind == "open":
            yield self._event("response.content_part.added", **place, part=_content(part, ""))
        elif kind == "delta":
            yield self._event(f"{name}.delta", **place, **scores, delta=text)
        else:
            yield self._event(f"{name}.done", **place, **scores, text=part.text)
            yield self._event("response.content_part.done", **place, part=_content(part, part.text))

    def _event(self, event: str, /, **data: Any) -> str:
        return named_event(event, {"sequence_number": next(self._numbers)} | data)

    def _item(self, part: Part, *, done: bool) -> Json:
        is_cut = self._is_cut and part is self._answer.parts[-1]
        item: Json = {
            "status": "in_progress" if not done else "incomplete" if is_cut else "completed"
        }
        if part.kind == "call":
            item |= {"type": "function_call", "id": f"fc_{part.id}", "call_id": f"call_{part.id}"}
            item |= self._names.get(part.name, {"name": part.name})
            return item | {"arguments": part.text if done else ""}
        item["content"] = [_content(part, part.text)] if done else []
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "id": f"rs_{part.id}", "summary": []}
        return item | {"type": "message", "id": f"msg_{part.id}", "role": "assistant"}

    def _response(self, status: str) -> Json:
        body, sampling = self._body, self._answer.request.sampling
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls"}
        settings = {"tools", "tool_choice", "text", "reasoning"}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model.target.identity.name,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            **body.model_dump(include=echoed),
            **body.model_dump(include=settings, by_alias=True, exclude_none=True),
        }


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _text(content: Content) -> str:
    return content if isinstance(content, str) else joined(part.text for part in content)


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name

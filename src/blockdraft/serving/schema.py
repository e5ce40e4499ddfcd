"""The request bodies. A field that is not listed here is refused by name, never ignored."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from blockdraft.api.options import Options
from blockdraft.serving.calls import Tools, call_schema
from blockdraft.serving.errors import ApiError
from blockdraft.text.tokenizer import Prompt

_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_MAX_CHOICES = 16


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        """Null asks for nothing, so it is fine even in a field that is not supported."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class StreamOptions(_Closed):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Body(_Closed):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    n: int | None = Field(None, ge=1, le=_MAX_CHOICES)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[int, float] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    # blockdraft's own: plain decoding for this request, and each token's source in a stream.
    speculate: bool = True
    show_drafts: bool = False
    # These concern billing and logging elsewhere, and cannot change an answer.
    user: str | None = None
    metadata: dict[str, str] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def options(self) -> Options:
        if self.show_drafts and not self.stream:
            raise ApiError(400, "show_drafts needs stream; set that too", "show_drafts")
        return Options(
            max_tokens=self.max_tokens,
            temperature=1.0 if self.temperature is None else self.temperature,
            top_p=self.top_p or None,
            top_k=1 if self.top_p == 0 else max(self.top_k or 0, 0),
            min_p=self.min_p,
            stop=self.stop,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=self.logit_bias,
        )


class CompletionBody(Body):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=_MAX_CHOICES)]
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None

    def prompts(self) -> list[Prompt]:
        return [self.prompt] if isinstance(self.prompt, str) else list(self.prompt)

    def options(self) -> Options:
        max_tokens = self.max_tokens or 16  # OpenAI's default for this route.
        return super().options() | Options(raw=True, logprobs=self.logprobs, max_tokens=max_tokens)


class Part(BaseModel):
    type: Literal["text"]
    text: str


class FunctionCall(BaseModel):
    name: str
    arguments: str


class ToolCall(BaseModel):
    id: str | None = None
    function: FunctionCall


class Message(_Closed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # Clients send an answer back whole, with these too.
    parsed: Any = None
    annotations: list[Any] | None = Field(None, max_length=0)

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"parsed", "annotations"})
        message["role"] = "system" if self.role == "developer" else self.role
        parts = self.content or ""
        message["content"] = parts if isinstance(parts, str) else "\n".join(p.text for p in parts)
        for call in message.get("tool_calls", ()):
            call["type"] = "function"
            try:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
            except (ValueError, RecursionError) as error:
                raise ApiError(400, "a tool call's arguments are not JSON", "messages") from error
        return message


class Function(_Closed):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Closed):
    type: Literal["function"]
    function: Function


class JsonSchema(_Closed):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # It always is.


class ResponseFormat(_Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class TemplateArguments(_Closed):
    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    response_format: ResponseFormat | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: TemplateArguments = TemplateArguments()
    reasoning_effort: Literal["none"] | None = None
    modalities: list[Literal["text"]] | None = None

    def prompts(self) -> list[Prompt]:
        return [[message.for_template() for message in self.messages]]

    @property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else self.tools or []

    @property
    def functions(self) -> Tools:
        nothing = {"type": "object", "additionalProperties": False}
        return {x.function.name: x.function.parameters or nothing for x in self.offered_tools}

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in (None, "none", "auto")

    def options(self) -> Options:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that too", "top_logprobs")
        if not self.forces_call and any(tool.function.strict for tool in self.offered_tools):
            raise ApiError(400, "strict tools need tool_choice to force a call", "tools")
        if self.reasoning_effort and self.chat_template_kwargs.enable_thinking:
            raise ApiError(400, "reasoning_effort contradicts enable_thinking", "reasoning_effort")
        schema = self._call_schema() if self.forces_call else self._format_schema()
        return super().options() | Options(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            tools=[tool.model_dump(exclude_none=True) for tool in self.offered_tools] or None,
            thinking=False if self.reasoning_effort else self.chat_template_kwargs.enable_thinking,
            json_schema=schema,
        )

    def _format_schema(self) -> dict[str, Any] | None:
        wanted = self.response_format
        if wanted and wanted.json_schema and wanted.type != "json_schema":
            raise ApiError(400, "a json_schema needs that type; set it", "response_format")
        if wanted is None or wanted.type == "text":
            return None
        if self.offered_tools:
            raise ApiError(400, "response_format would rule out tools; drop one", "response_format")
        if wanted.type == "json_object":
            return {"type": "object"}
        if wanted.json_schema is None:
            raise ApiError(400, "response_format lacks its json_schema; add it", "response_format")
        return wanted.json_schema.definition

    def _call_schema(self) -> dict[str, Any]:
        """A forced call is generated as bare JSON, without the tags around it."""
        self._format_schema()
        tools = self.functions
        if isinstance(self.tool_choice, Tool):
            tools = {k: v for k, v in tools.items() if k == self.tool_choice.function.name}
        if not tools:
            raise ApiError(400, "tool_choice needs a tool that is in tools", "tool_choice")
        return call_schema(tools)

"""One HTTP request's life: tickets for the worker, then a response or a stream of events."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from blockdraft.api.generation import Chunk
from blockdraft.api.loading import Model
from blockdraft.api.options import encode_prompt, request_for, stop_strings
from blockdraft.engine.request import Request
from blockdraft.engine.sampling import random_seed
from blockdraft.serving.choices import ChatChoice, Choice, Json, TextChoice, usage
from blockdraft.serving.errors import ApiError
from blockdraft.serving.guard import error_response
from blockdraft.serving.limits import Limits
from blockdraft.serving.parsing import CALL, THINK, Kind, Parser
from blockdraft.serving.schema import Body, ChatBody
from blockdraft.serving.worker import Ticket


class Exchange(Response):
    """However sending it ends, its tickets are given up."""

    def __init__(
        self, body: Body, model: Model, limits: Limits, loop: asyncio.AbstractEventLoop
    ) -> None:
        super().__init__()
        self._body, self._model, self._loop = body, model, loop
        self._results: asyncio.Queue[tuple[int, Chunk | Exception]] = asyncio.Queue()
        self._choices: list[Choice] = []
        self._id, self._created = secrets.token_hex(12), int(time.time())
        self.tickets: list[Ticket] = []

        options = body.options()
        max_tokens = options["max_tokens"]
        stop, raw = stop_strings(options), bool(options.get("raw"))
        constrained = options.get("json_schema") is not None
        seed = random_seed() if body.seed is None else body.seed
        for prompt in body.prompts():
            tokens = encode_prompt(model, prompt, options)
            room = limits.cache_bytes // model.target.cache_bytes_per_token - len(tokens)
            options["max_tokens"] = max_tokens or max(1, min(limits.default_max_tokens, room))
            for choice in range(body.n or 1):
                options["seed"] = (seed + choice) % 2**64
                request = replace(request_for(model, tokens, options), speculate=body.speculate)
                self.tickets.append(
                    Ticket(request, stop, raw, partial(self._hear, len(self.tickets)))
                )
                self._choices.append(self._choice(request, constrained=constrained))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def never() -> Json:
            return await self._loop.create_future()  # type: ignore[no-any-return]

        async def respond() -> None:
            response = await self._response()
            await response(scope, never, send)

        tasks = [asyncio.create_task(respond()), asyncio.create_task(disconnect())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for ticket in self.tickets:
                ticket.abandoned = True
            self.tickets.clear()
            for task in tasks:
                task.cancel()

    def _choice(self, request: Request, *, constrained: bool) -> Choice:
        body, tokenizer, index = self._body, self._model.tokenizer, len(self._choices)
        if not isinstance(body, ChatBody):
            return TextChoice(index, tokenizer)
        if body.functions and not body.forces_call and CALL not in tokenizer.template_source:
            raise ApiError(
                400,
                "this model's tools are not in the Hermes or Qwen format, so a call "
                "must be forced with tool_choice",
                "tools",
            )
        reasons = THINK in tokenizer.template_source and not constrained
        opened = reasons and tokenizer.decode(request.prompt[-8:]).rstrip().endswith(THINK)
        start: Kind = "call" if body.forces_call else "reasoning" if opened else "content"
        parser = Parser(reasons=reasons, tools=body.functions, start=start)
        return ChatChoice(index, tokenizer, parser, one_call=body.parallel_tool_calls is False)

    def _hear(self, index: int, result: Chunk | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The loop closes when the server ends.
            self._loop.call_soon_threadsafe(self._results.put_nowait, (index, result))

    async def _updates(self) -> AsyncIterator[Json]:
        while not all(choice.completion for choice in self._choices):
            index, result = await self._results.get()
            if isinstance(result, Exception):
                raise ApiError.of(result)
            update = self._choices[index].add(result)
            if self._body.show_drafts:
                update["drafts"] = list(zip(result.pieces, result.sources, strict=True))
            yield update

    async def _response(self) -> Response:
        if self._body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(
                self._events(), headers=headers, media_type="text/event-stream"
            )
        try:
            async for _ in self._updates():
                pass
        except ApiError as error:
            return error_response(error)
        return JSONResponse(self._envelope([c.whole() for c in self._choices]) | self._usage())

    async def _events(self) -> AsyncIterator[str]:
        def event(data: Json) -> str:
            return f"data: {json.dumps(data)}\n\n"

        try:
            async for update in self._updates():
                yield event(self._envelope([update]))
            if self._body.stream_options and self._body.stream_options.include_usage:
                yield event(self._envelope([]) | self._usage())
        except ApiError as error:
            yield event(error.body())
        yield "data: [DONE]\n\n"

    def _envelope(self, choices: list[Json]) -> Json:
        prefix, kind = "cmpl", "text_completion"
        if isinstance(self._body, ChatBody):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * bool(self._body.stream)
        return {
            "id": f"{prefix}-{self._id}",
            "object": kind,
            "created": self._created,
            "model": self._model.target.identity.name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        completions = [choice.completion for choice in self._choices if choice.completion]
        return {"usage": usage(completions, self._body.n or 1)}

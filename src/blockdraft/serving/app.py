"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import HTMLResponse, JSONResponse, Response

from blockdraft.api.generation import Generator
from blockdraft.api.loading import Model
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.errors import BlockdraftError
from blockdraft.serving.access import LOOPBACK_ORIGIN, Access
from blockdraft.serving.errors import ApiError
from blockdraft.serving.exchange import Exchange
from blockdraft.serving.guard import Guard
from blockdraft.serving.limits import Limits
from blockdraft.serving.log import RequestLog, remark
from blockdraft.serving.protocols.chat import ChatBody
from blockdraft.serving.protocols.completions import CompletionBody
from blockdraft.serving.protocols.fields import Body
from blockdraft.serving.protocols.messages import MessagesBody
from blockdraft.serving.protocols.models import model_card, model_list
from blockdraft.serving.protocols.responses import ResponsesBody
from blockdraft.serving.protocols.tokens import DetokenizeBody, TokenizeBody, count_tokens
from blockdraft.serving.protocols.validation import Fields, refusal
from blockdraft.serving.reply import Json
from blockdraft.serving.task import Planner
from blockdraft.serving.worker import Worker

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; frame-ancestors 'none'; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)
_FAULTS: dict[int | str, Json] = {
    "4XX": {"description": "A fault in the request, or a full queue."}
}
_CONTENT: Json = {"application/json": {}, "text/event-stream": {}}
_ANSWERS = _FAULTS | {200: {"content": _CONTENT}}
_UNLISTED: dict[str, Any] = {"include_in_schema": False}
_NAMES_LOGGED = 12
_LARGE_BODY = 1 << 18  # Bytes.


def create_app(
    model: Model, proposer: Proposer, limits: Limits, access: Access | None = None
) -> FastAPI:
    worker = Worker(Generator(model, proposer, limits.prefix_cache_bytes), limits)
    planner, access = Planner(model, limits), access or Access()
    counting = asyncio.Lock()
    card = model_card(model.target.identity.name, planner.context, int(time.time()))
    page = (files("blockdraft.serving") / "page.html").read_text("utf-8")

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        worker.start()
        yield
        worker.stop()

    # FastAPI's documentation pages load scripts from other sites, so they are off.
    app = FastAPI(
        title="blockdraft",
        version=version("blockdraft"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.add_middleware(Guard, limits=limits, access=access)
    app.add_middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_origin_regex=LOOPBACK_ORIGIN,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
    )
    app.add_middleware(RequestLog)
    for kind in (ApiError, BlockdraftError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    async def answer(request: Request, body: Body) -> Response:
        body.sent_from(request.client.host if request.client else None)
        # A large body can take seconds to tokenise, and a few would take every thread.
        async with counting if len(await request.body()) > _LARGE_BODY else nullcontext():
            return await _run(request, body, lambda: Exchange(body, planner, worker))

    async def count(request: Request, body: Fields, work: Callable[[], Json]) -> Response:
        async with counting:  # No queue bounds these, and tokenising takes much memory.
            return await _run(request, body, lambda: JSONResponse(work()))

    @app.post("/chat/completions", **_UNLISTED)  # llama-server's clients may leave out /v1.
    @app.post("/v1/chat/completions", responses=_ANSWERS)
    async def chat_completions(request: Request, body: ChatBody) -> Response:
        return await answer(request, body)

    @app.post("/v1/completions", responses=_ANSWERS)
    async def completions(request: Request, body: CompletionBody) -> Response:
        return await answer(request, body)

    @app.post("/responses", **_UNLISTED)
    @app.post("/v1/responses", responses=_ANSWERS)
    async def responses(request: Request, body: ResponsesBody) -> Response:
        return await answer(request, body)

    @app.api_route("/v1/responses/{_:path}", methods=["GET", "POST", "DELETE"], **_UNLISTED)
    @app.api_route("/v1/conversations{_:path}", methods=["GET", "POST", "DELETE"], **_UNLISTED)
    async def stored() -> Response:
        raise ApiError(404, "this server stores no responses or conversations; send all as input")

    @app.post("/v1/messages", responses=_ANSWERS)
    async def messages(request: Request, body: MessagesBody) -> Response:
        return await answer(request, body)

    @app.post("/v1/messages/count_tokens", responses=_FAULTS)
    async def messages_count_tokens(request: Request, body: MessagesBody) -> Response:
        return await count(request, body, lambda: count_tokens(body, planner))

    @app.post("/tokenize", responses=_FAULTS)
    async def tokenize(request: Request, body: TokenizeBody) -> Response:
        return await count(request, body, lambda: body.answer(planner))

    @app.post("/detokenize", responses=_FAULTS)
    async def detokenize(request: Request, body: DetokenizeBody) -> Response:
        return await count(request, body, lambda: body.answer(planner))

    @app.get("/models", **_UNLISTED)
    @app.get("/v1/models")
    async def models() -> Json:
        return model_list(card)

    @app.get("/v1/models/{any_name:path}")
    async def one_model(any_name: str) -> Json:
        return card

    @app.get("/health", responses={503: {"description": "The engine has stalled."}})
    async def health() -> Response:
        if worker.stalled:
            return JSONResponse({"status": "stalled"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", **_UNLISTED)
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/", **_UNLISTED)
    async def index() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


async def _run(request: Request, body: Fields, work: Callable[[], Response]) -> Response:
    """In a thread: tokenising a long prompt or compiling a schema would hold up every stream."""

    def checked() -> Response:
        if names := list(dict.fromkeys(body.unknown_fields()))[:_NAMES_LOGGED]:
            remark(request.scope, "ignored " + ", ".join(ascii(name[:40]) for name in names))
        return work()

    return await asyncio.to_thread(checked)


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response(path)
        response.headers.update(error.headers or {})
        return response
    fault = refusal(error) if isinstance(error, RequestValidationError) else ApiError.of(error)
    if cause := fault.code or fault.param:  # The message may quote the request.
        remark(request.scope, f"refused for {cause[:80]!a}")
    return fault.response(path)

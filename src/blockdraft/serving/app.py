"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, JSONResponse, Response

from blockdraft.api.generation import Generator
from blockdraft.api.loading import Model
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.errors import BlockdraftError
from blockdraft.serving.errors import ApiError
from blockdraft.serving.exchange import Exchange
from blockdraft.serving.guard import Guard, error_response
from blockdraft.serving.limits import Limits
from blockdraft.serving.schema import Body, ChatBody, CompletionBody
from blockdraft.serving.worker import Worker

_PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {"application/json": {}, "text/event-stream": {}}},
    "4XX": {"description": "A fault in the request, or a full queue, in OpenAI's error shape."},
}


def create_app(
    model: Model, proposer: Proposer, limits: Limits, api_key: str | None = None
) -> FastAPI:
    worker = Worker(Generator(model, proposer, limits.prefix_cache_bytes), limits)
    name, created = model.target.identity.name, int(time.time())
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
    app.add_middleware(Guard, limits=limits, api_key=api_key)
    for kind in (ApiError, BlockdraftError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)

    async def answer(body: Body) -> Response:
        # Tokenising a long prompt or compiling a schema would hold up every stream.
        exchange = await asyncio.to_thread(
            Exchange, body, model, limits, asyncio.get_running_loop()
        )
        worker.submit(exchange.tickets)
        return exchange

    @app.post("/v1/chat/completions", responses=_RESPONSES)
    async def chat_completions(body: ChatBody) -> Response:
        return await answer(body)

    @app.post("/v1/completions", responses=_RESPONSES)
    async def completions(body: CompletionBody) -> Response:
        return await answer(body)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await one_model(name)]}

    @app.get("/v1/models/{any_name:path}")
    async def one_model(any_name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": created, "owned_by": "blockdraft"}

    @app.get("/health", responses={503: {"description": "The engine has stalled."}})
    async def health() -> Response:
        if worker.stalled:
            return JSONResponse({"status": "stalled"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(worker.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    return app


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = error_response(ApiError(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response
    if not isinstance(error, RequestValidationError):
        return error_response(ApiError.of(error))
    # Of a union's members, the one whose type matched has the most to say.
    fault = min(error.errors(), key=lambda fault: fault["type"] in ("string_type", "list_type"))
    # A location also names the member of each union that was tried, such as list[Part].
    path = [str(x) for x in fault["loc"][1:] if not any(c in str(x) for c in "[-") and x != "str"]
    if fault["type"] == "json_invalid" or len(fault["loc"]) == 1:
        message = "the body must be a JSON object, sent as application/json"
        return error_response(ApiError(400, message))
    param = ".".join(path) or str(fault["loc"][1])
    cause = "is not supported; drop it" if fault["type"] == "extra_forbidden" else None
    return error_response(ApiError(400, f"{param} {cause or 'is wrong: ' + fault['msg']}", param))

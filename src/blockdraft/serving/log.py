"""One line for each request, which never holds its text."""

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")
_NOTES = "blockdraft.notes"


def remark(scope: Scope, text: str) -> None:
    """Add to the request's line."""
    scope[_NOTES].append(text)


class RequestLog:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, scope[_NOTES] = time.monotonic(), "-", []

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, watch)
        finally:
            if not (scope["path"] in _POLLED and str(status) == "200"):
                path = scope["raw_path"][:80].decode("ascii", "replace")
                line = f"{scope['method']} {path} {status} in {time.monotonic() - started:.2f} s"
                logger.info("%s", "; ".join([line, *scope[_NOTES]]))

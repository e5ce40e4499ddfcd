"""The HTTP server, with the deadlines that uvicorn lacks."""

import asyncio
import math
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from blockdraft.serving.limits import Limits

_CHECKS = 30  # In the time that a client is allowed.


class _Connection(H11Protocol):
    """Drops a client once it has kept one request waiting too long, in all, to send or to read.

    The application then sees a disconnect, and lets go of what the request held.
    """

    limits: Limits
    _checks_failed = 0
    _closes_at = math.inf

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watched = self.cycle
        self._schedule()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._closes_at = self.loop.time() + self.limits.drain_seconds
        if self.conn.their_state is h11.SEND_BODY:
            self.transport.abort()
        else:
            super().shutdown()

    def _schedule(self) -> None:
        interval = self.limits.client_seconds / _CHECKS
        self._timer: asyncio.TimerHandle = self.loop.call_later(interval, self._check)

    def _check(self) -> None:
        if self._watched is not self.cycle:
            self._watched, self._checks_failed = self.cycle, 0
        unsent = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        self._checks_failed += unsent or self.transport.get_write_buffer_size() > 0
        if self._checks_failed >= _CHECKS or self.loop.time() > self._closes_at:
            self.transport.abort()
        else:
            self._schedule()


def http_server(app: ASGIApp, limits: Limits) -> uvicorn.Server:
    connection = type("Connection", (_Connection,), {"limits": limits})
    return uvicorn.Server(uvicorn.Config(app, http=connection, ws="none", log_level="error"))

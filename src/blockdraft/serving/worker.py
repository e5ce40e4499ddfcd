"""The thread that owns the engine, and the queue in front of it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from blockdraft.api.generation import Chunk, Generator, Listener
from blockdraft.engine.request import Job, Request, most_cache_bytes
from blockdraft.errors import BlockdraftError
from blockdraft.serving.errors import ApiError
from blockdraft.serving.limits import Limits
from blockdraft.serving.metrics import Metrics

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Ticket:
    """One answer that a client waits for. Its listener is called on the engine's thread."""

    request: Request
    stop: Sequence[str]
    raw: bool
    skip_special_tokens: bool
    listener: Listener
    abandoned: bool = False  # Any thread may set this; the next step frees the slot.
    arrived: float | None = field(default_factory=time.monotonic)  # None once it has a token.


class Worker:
    def __init__(self, generator: Generator, limits: Limits) -> None:
        self.metrics = Metrics()
        self.capacity, self._places_taken = limits.running + limits.waiting, 0
        self._generator, self._limits = generator, limits
        self._waiting: deque[Ticket] = deque()
        self._running: dict[Ticket, Job] = {}
        self._changed = threading.Condition()  # Guards `_waiting` and `_stopping`.
        self._stopping = False
        self._busy_since: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.metrics.running.set_function(lambda: len(self._running))
        self.metrics.waiting.set_function(lambda: len(self._waiting))
        if prefixes := generator.engine.prefixes:
            self.metrics.prefix_cache_bytes.set_function(lambda: prefixes.size)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify()
        self._thread.join(self._limits.stall_seconds)

    @property
    def stalled(self) -> bool:
        since = self._busy_since
        late = since is not None and time.monotonic() - since > self._limits.stall_seconds
        return late or not self._thread.is_alive()

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Reserve places in the queue. Only the event loop's thread calls this."""
        if self.stalled:
            raise ApiError(503, "the engine has stalled; restart the server")
        if self._places_taken + count > self.capacity:
            raise ApiError(429, "the server's queue is full; try again shortly")
        self._places_taken += count
        try:
            yield
        finally:
            self._places_taken -= count

    def submit(self, ticket: Ticket) -> None:
        """Its whole length must fit the cache."""
        with self._changed:
            self._waiting.append(ticket)
            self._changed.notify()

    def _bytes(self, ticket: Ticket) -> int:
        return most_cache_bytes(self._generator.model.target, ticket.request)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._busy_since = None
                self._changed.wait_for(lambda: self._stopping or self._waiting or self._running)
                if self._stopping:
                    return
                self._busy_since = time.monotonic()
                abandoned = [t for t in (*self._waiting, *self._running) if t.abandoned]
                self._waiting = deque(t for t in self._waiting if t not in abandoned)
            for ticket in abandoned:
                if job := self._running.pop(ticket, None):
                    self._generator.cancel(job)
                self.metrics.ended.labels("abandoned").inc()
            self._admit()
            self._generator.step()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self._limits.running:
            ticket = self._waiting[0]
            if sum(map(self._bytes, (ticket, *self._running))) > self._limits.cache_bytes:
                return
            try:
                self._running[ticket] = self._generator.submit(
                    ticket.request,
                    partial(self._deliver, ticket),
                    ticket.stop,
                    raw=ticket.raw,
                    skip_special_tokens=ticket.skip_special_tokens,
                )
            except Exception as error:
                self._deliver(ticket, error)
            with self._changed:
                self._waiting.popleft()

    def _deliver(self, ticket: Ticket, result: Chunk | Exception) -> None:
        if isinstance(result, Exception):
            outcome: str | None = "error"
            if not isinstance(result, BlockdraftError):
                logger.error("an answer failed", exc_info=result)
        else:
            outcome = result.completion.finish_reason if result.completion else None
            waited = None if ticket.arrived is None else time.monotonic() - ticket.arrived
            self.metrics.observe(result, waited)
            ticket.arrived = None
        if outcome:
            self._running.pop(ticket, None)
            self.metrics.ended.labels(outcome).inc()
        ticket.listener(result)

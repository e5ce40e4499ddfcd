"""Which requests run in each step, for the library and the server alike.

Memory goes to requests in their order of arrival, each counted at the length that it has reached.
One that does not fit in what the older ones leave has to wait, or is paused if it was running.
The oldest always runs, so every request ends.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from blockdraft.api.generation import Chunk, Completion, Generator, Listener
from blockdraft.backends.protocols import LoadedTarget
from blockdraft.engine.loop import ROOM_TO_GROW
from blockdraft.engine.prefixes import PrefixCache
from blockdraft.engine.request import Job, Request, rows_to_keep

_FEATURE_BYTES = 4  # Of one number, at most.


def default_memory(target: LoadedTarget) -> int:
    """Caches grow by doubling, and a prefix cache takes its own share."""
    return target.available_memory() // 3


class Abandoned(Exception):
    """What a listener is told once its abandoned request has been dropped."""


@dataclass(eq=False)
class Ticket:
    """A request, from its arrival to its end."""

    request: Request
    listener: Listener
    prefixes: PrefixCache | None
    settings: dict[str, Any]
    abandoned: bool = False  # Any thread may set this, even in mid-step.
    outcome: Completion | Exception | None = None
    job: Job | None = None  # While it runs or is paused.
    proposer_bytes: int = 0  # The most that the proposer has held for it.

    @property
    def running(self) -> bool:
        return (job := self.job) is not None and not job.paused

    @property
    def paused(self) -> bool:
        return (job := self.job) is not None and job.paused


class Scheduler:
    """Any thread may submit, and whichever needs tokens steps the engine and calls the listeners.

    Without a limit on `memory`, one is set from what is free whenever requests begin to compete.
    """

    def __init__(
        self, generator: Generator, memory: int | None = None, most_running: int | None = None
    ) -> None:
        self.generator = generator
        self.tickets: list[Ticket] = []  # The oldest first.
        self.stepping_since: float | None = None
        self._target, self._engine = generator.model.target, generator.engine
        self._limit = self._memory = memory
        self._most_running = most_running
        self._turn = threading.Condition()

    @property
    def held_bytes(self) -> int:
        return sum(self._bytes(ticket) for ticket in self.tickets.copy() if ticket.running)

    def submit(
        self,
        request: Request,
        listener: Listener = lambda news: None,
        prefixes: PrefixCache | None = None,
        **settings: Any,
    ) -> Ticket:
        """The arguments are those of `Generator.submit`."""
        ticket = Ticket(request, listener, prefixes or self._engine.prefixes, settings)
        self.tickets.append(ticket)
        return ticket

    def run_until(self, is_ready: Callable[[], object]) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: is_ready() or self.stepping_since is None)
                if is_ready():
                    return
                self.stepping_since = time.monotonic()
            try:
                self._step()
            finally:
                with self._turn:
                    self.stepping_since = None
                    self._turn.notify_all()

    def _step(self) -> None:
        for ticket in self.tickets.copy():
            if ticket.abandoned:
                self._try(self._drop, ticket)
            elif ticket.job and ticket.running:
                held = self._engine.proposer.held_bytes(ticket.job)
                ticket.proposer_bytes = max(ticket.proposer_bytes, held)
        chosen = self._choose(tickets := self.tickets.copy())
        for ticket in tickets:
            if ticket.running and ticket not in chosen:
                self._try(self._pause, ticket)
        for ticket in chosen:
            if not ticket.running:
                self._try(self._start, ticket)
        self.generator.step()

    def _choose(self, tickets: list[Ticket]) -> list[Ticket]:
        """To start, a request needs room for all to grow. Otherwise it would soon be paused."""
        if len(tickets) < 2:
            return tickets
        if self._memory is None:
            self._memory = default_memory(self._target)
        chosen: list[Ticket] = []
        taken = taken_soon = 0
        for ticket in tickets:
            now, soon = taken + self._bytes(ticket), taken_soon + self._bytes(ticket, ROOM_TO_GROW)
            if not chosen or (now if ticket.running else soon) <= self._memory:
                chosen.append(ticket)
                taken, taken_soon = now, soon
            if len(chosen) == self._most_running:
                break
        return chosen

    def _bytes(self, ticket: Ticket, growth: int = 0) -> int:
        """What it holds once it has read its text, and written `growth` more tokens."""
        request, job, proposer = ticket.request, ticket.job, self._engine.proposer
        length = len(job.tokens if job else request.prompt) + growth
        length = min(length, request.max_length(self._target))
        row = len(proposer.taps) * self._target.identity.hidden_size * _FEATURE_BYTES
        # Features wait for the drafter's next draft, and others for the prefix cache.
        drafting = max(min(length, proposer.window or length) * row, ticket.proposer_bytes)
        is_kept = ticket.prefixes is not None and ticket.prefixes.keeps(request)
        kept = rows_to_keep(length, proposer.window) * row if is_kept else 0
        return self._target.cache_bytes(length) + drafting + kept

    def _start(self, ticket: Ticket) -> None:
        if ticket.job:
            self._engine.resume(ticket.job, ticket.prefixes)
        else:
            listener = partial(self._tell, ticket)
            ticket.job = self.generator.submit(
                ticket.request, listener, prefixes=ticket.prefixes, **ticket.settings
            )

    def _pause(self, ticket: Ticket) -> None:
        assert ticket.job
        self._engine.pause(ticket.job)

    def _drop(self, ticket: Ticket, cause: Exception | None = None) -> None:
        if ticket.job:
            self.generator.cancel(ticket.job)
        self._tell(ticket, cause or Abandoned())

    def _try(self, action: Callable[[Ticket], None], ticket: Ticket) -> None:
        """Each action allocates or copies a cache. If that fails, only this request ends."""
        try:
            action(ticket)
        except Exception as error:
            self._drop(ticket, error)

    def _tell(self, ticket: Ticket, news: Chunk | Exception) -> None:
        if outcome := news if isinstance(news, Exception) else news.completion:
            ticket.outcome, ticket.job = outcome, None
            self.tickets.remove(ticket)
            if not self.tickets:
                self._memory = self._limit
        ticket.listener(news)

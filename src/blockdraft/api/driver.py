"""One generator, run by the threads that wait for its tokens."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from blockdraft.api.generation import Generator, Listener
from blockdraft.engine.request import Job, Request


class Driver:
    """Whichever thread needs tokens steps the engine, after any pending submits and cancels."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._errands: deque[Callable[[], None]] = deque()
        self._turn = threading.Condition()
        self._stepping = False

    def submit(self, request: Request, listener: Listener, **settings: Any) -> Callable[[], None]:
        """Returns a function that cancels the request, and is safe even in mid-step."""
        jobs: list[Job] = []

        def submit() -> None:
            try:
                jobs.append(self._generator.submit(request, listener, **settings))
            except Exception as error:
                listener(error)

        def cancel() -> None:
            for job in jobs:
                self._generator.cancel(job)

        self._errands.append(submit)
        return lambda: self._errands.append(cancel)

    def run_until(self, is_ready: Callable[[], object]) -> None:
        while True:
            with self._turn:
                self._turn.wait_for(lambda: is_ready() or not self._stepping)
                if is_ready():
                    return
                self._stepping = True
            try:
                while self._errands:
                    self._errands.popleft()()
                self._generator.step()
            finally:
                with self._turn:
                    self._stepping = False
                    self._turn.notify_all()

"""Answering many prompts: several at a time, in order, with what they share computed once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

from blockdraft.api.driver import Driver
from blockdraft.api.generation import Chunk, Completion
from blockdraft.backends.protocols import LoadedTarget
from blockdraft.engine.prefixes import PrefixCache
from blockdraft.engine.request import Job, Request, most_cache_bytes
from blockdraft.errors import BlockdraftError

_CONCURRENCY = 16  # With their guesses, enough tokens for a pass to be compute-bound.
_SHORTEST_PREFIX = 16  # Tokens. A shorter one is not worth a pass of its own.


class Task(NamedTuple):
    request: Request
    settings: dict[str, Any]  # For `Generator.submit`.


@dataclass(eq=False)
class _Answer:
    result: Completion | Exception | None = None
    cache_bytes: int = 0
    cancel: Callable[[], None] = lambda: None


class _SharedPrefix(PrefixCache):
    """Keeps the KV cache of one request, which only prefills the shared prefix."""

    request: Request | None = None

    def bookmarks(self, job: Job) -> list[int]:
        return super().bookmarks(job) if job.request is self.request else []

    def store(self, job: Job) -> None:
        if job.request is self.request:
            self._entries.clear()
            super().store(job)


class Batch:
    def __init__(self, driver: Driver, target: LoadedTarget) -> None:
        self._driver, self._target = driver, target
        memory = target.available_memory()
        self._prefix = _SharedPrefix(memory // 4)
        self._most_bytes = memory // 4  # Caches grow by doubling.
        self._running: set[_Answer] = set()

    def run(
        self, tasks: Iterable[Task | BlockdraftError]
    ) -> Iterator[Completion | BlockdraftError]:
        """Reads `tasks` only as there is room to run them. A failed task yields its error."""
        answers = deque[_Answer]()
        try:
            for task, following in pairwise(chain(tasks, [None])):
                if isinstance(task, Task):
                    if isinstance(following, Task):
                        self._share(task.request, following.request)
                    answers.append(self._start(task))
                else:
                    answers.append(_Answer(task))
                while answers and answers[0].result:
                    yield self._result(answers.popleft())
            while answers:
                yield self._result(answers.popleft())
        finally:
            for answer in [*self._running]:
                answer.cancel()

    def _share(self, request: Request, following: Request) -> None:
        """Prefill the prefix that two requests share, unless nearly all of it is cached."""
        saved = self._prefix.request.prompt if self._prefix.request else ()
        shared = _common(request.prompt[:-1], following.prompt[:-1])
        known = len(saved) if _common(saved, request.prompt[:-1]) == len(saved) else 0
        if shared >= known + _SHORTEST_PREFIX:
            reading = Request(request.prompt[:shared], 1, cache_salt=request.cache_salt)
            self._prefix.request = reading
            self._result(self._start(Task(reading, {})))

    def _start(self, task: Task) -> _Answer:
        request, most = task.request, min(_CONCURRENCY, self._target.batch_size)
        answer = _Answer(None, most_cache_bytes(self._target, request))

        def has_room() -> bool:
            running = [*self._running, answer]
            fits = sum(x.cache_bytes for x in running) <= self._most_bytes
            return (fits and len(running) <= most) or len(running) == 1

        def listen(news: Chunk | Exception) -> None:
            if result := news if isinstance(news, Exception) else news.completion:
                answer.result = result
                self._running.discard(answer)

        self._driver.run_until(has_room)
        self._running.add(answer)
        answer.cancel = self._driver.submit(request, listen, prefixes=self._prefix, **task.settings)
        return answer

    def _result(self, answer: _Answer) -> Completion | BlockdraftError:
        self._driver.run_until(lambda: answer.result)
        if isinstance(answer.result, Completion | BlockdraftError):
            return answer.result
        assert answer.result
        raise answer.result


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))

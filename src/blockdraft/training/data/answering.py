"""Having the target answer prompts, many at a time, and keeping the features that it computes."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from blockdraft.arrays import Array, Ints, to_bfloat16
from blockdraft.backends.protocols import LoadedTarget
from blockdraft.engine.loop import Engine
from blockdraft.engine.prefixes import PrefixCache
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.protocols import Features, Target
from blockdraft.engine.request import Job, Request
from blockdraft.text.loops import is_loop
from blockdraft.training.data.corpus import Example

_CONCURRENCY = 24  # Enough rows for a pass to be bound by arithmetic rather than by memory.
_LOOP_CHECK_INTERVAL = 16
_PREFIX_BYTES = 128 << 20  # Prompts share their system turn, which is then computed only once.


def concurrency_of(target: LoadedTarget) -> int:
    """Where company makes no answer cheaper, it would only leave many unfinished at the end."""
    return _CONCURRENCY if target.batches else 1


def answer(
    target: Target[Any],
    taps: tuple[int, ...],
    requests: Iterable[tuple[int, Request]],
    is_over: Callable[[], bool],
    concurrency: int,
) -> Iterator[Example]:
    """Yield an example for each numbered request, in order of completion.

    Requests are drawn only as room frees up. An answer is cut short once it loops, and all
    are when time `is_over`.
    """
    engine, waiting = Engine(target, Proposer(taps), PrefixCache(_PREFIX_BYTES)), iter(requests)
    running: dict[Job, tuple[int, list[Array]]] = {}

    def finish(job: Job) -> Example:
        engine.cancel(job)
        number, rows = running.pop(job)
        return Example(number, len(job.request.prompt), np.array(job.tokens), np.concatenate(rows))

    while not is_over():
        for number, request in islice(waiting, concurrency - len(running)):
            job = engine.submit(request)
            running[job] = number, [_stored(features) for features in job.features]
        if not running:
            return
        for job, _, features, _ in engine.step():
            if job.error:
                raise job.error
            running[job][1].append(_stored(features))
            if job.finish_reason or (job.steps % _LOOP_CHECK_INTERVAL == 0 and is_loop(job.output)):
                yield finish(job)
    yield from [finish(job) for job in list(running) if job.steps]


class FeatureReader:
    """Computes the features that `answer` keeps, for a text that is already written."""

    def __init__(self, target: LoadedTarget, taps: tuple[int, ...]) -> None:
        self.taps = taps
        self.bytes_per_token = 2 * len(taps) * target.identity.hidden_size
        self._target, self._turn = target, threading.Lock()

    def __call__(self, tokens: Ints) -> Array:
        request = Request(tokens[:-1].tolist(), max_tokens=1)
        with self._turn:
            (example,) = answer(self._target, self.taps, [(0, request)], lambda: False, 1)
        return example.features


def _stored(features: Features) -> Array:
    on_host = isinstance(features, np.ndarray)
    return to_bfloat16(features if on_host else features.float().cpu().numpy())

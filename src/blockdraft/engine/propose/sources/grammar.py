"""Guessing the tokens that a schema or a tool call's format forces."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from blockdraft.engine.propose.sources.base import Evidence, Gram, Guess, GuessSource, Opinion
from blockdraft.engine.request import Job
from blockdraft.engine.rules import Guide

_ODDS = 99  # The model may spell the forced text in other tokens.


@dataclass
class _Forced(Opinion):
    token: int
    is_final = True

    def offer(self, guesses: dict[int, Guess]) -> None:
        guesses[self.token] = Guess(self.token, "grammar")

    def evidence(self, guesses: Sequence[Guess]) -> list[Evidence]:
        return [{"forced": guess.token == self.token} for guess in guesses]


class GrammarSource(GuessSource):
    name = "grammar"

    def __init__(self) -> None:
        self._guides: dict[Job, Guide] = {}

    def prior(self, *, greedy: bool, models: int) -> Evidence:
        return {"forced": math.log(_ODDS)}

    def open(self, job: Job) -> None:
        if guide := next((x for x in job.request.rules if isinstance(x, Guide)), None):
            self._guides[job] = guide

    def close(self, job: Job) -> None:
        self._guides.pop(job, None)

    def begin(self, jobs: Sequence[Job], *, sparing: bool) -> list[Job]:
        return [job for job in jobs if job in self._guides]

    def opinion(self, job: Job, path: Gram) -> Opinion | None:
        token = self._guides[job].expected(path[1:])
        return None if token is None else _Forced(token)

"""Answers that are written once, and on which any number of drafters can then be scored."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from blockdraft.api.loading import Model
from blockdraft.arrays import Array
from blockdraft.drafters.trial import LEAST_LOG, log_probability
from blockdraft.engine.loop import Engine
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.protocols import Draft, Drafter, Features
from blockdraft.engine.request import Job, Request
from blockdraft.text.loops import is_loop

_SCORED_DEPTH = 4
_STANDARD_ERRORS = 4
_LEAST_GAIN = 0.015  # In log-probability.
_LOST = 0.2  # Right guesses per anchor.


@dataclass(frozen=True)
class Probe:
    prompt: list[Features]  # In chunks.
    answer: list[int]
    features: list[Features]  # A row for each token of the answer but the last.
    context: list[int]  # The prompt's tokens.


@dataclass(frozen=True)
class Result:
    """A drafter's record on some probes."""

    tau: float  # Tokens per pass, if whole greedy chains were verified.
    logs: Array  # For each anchor, the mean log-probability of the tokens that followed it.
    accepted: Array  # For each anchor, the guesses that were right.
    finite: bool
    draft_seconds: float

    def beats(self, other: "Result") -> bool:
        """Likelihood shows faults that cost only a little acceptance, and seldom by chance."""
        gains, more = self.logs - other.logs, self.accepted - other.accepted
        # A drafter that is nearly always wrong gains likelihood just by being less confident.
        is_lost = self.accepted.mean() < _LOST and not _is_positive(more)
        return _is_positive(gains) and gains.mean() > _LEAST_GAIN and more.sum() > 0 and not is_lost


@dataclass(frozen=True)
class Probes:
    items: list[Probe]
    layers: tuple[int, ...]  # Whose outputs the features hold.
    hidden_size: int

    @classmethod
    def write(
        cls, model: Model, requests: Sequence[Request], layers: tuple[int, ...], seconds: float
    ) -> "Probes":
        """Answers are cut short once they loop, or `seconds` after the last prompt was read."""
        engine, deadline = Engine(model.target, Proposer(layers)), math.inf
        rows: dict[Job, tuple[list[Features], list[Features]]] = {
            engine.submit(request): ([], []) for request in requests
        }
        while engine.jobs and time.monotonic() < deadline:
            for job, _, features, _ in engine.step():
                if job.error:
                    raise job.error
                rows[job][job.steps > 0].append(features)
                if is_loop(job.output):
                    engine.cancel(job)
            if not any(job.prefilling for job in engine.jobs):
                deadline = min(deadline, time.monotonic() + seconds)
        items = [
            Probe(prompt, job.output, answer, list(job.request.prompt))
            for job, (prompt, answer) in rows.items()
            if answer
        ]
        return cls(items, layers, model.target.identity.hidden_size)

    def shortened(self, anchors: int) -> "Probes":
        """Cut down to about this many anchors in all."""
        each = max(2, anchors // len(self.items))
        items = [
            Probe(x.prompt, x.answer[: each + 1], x.features[:each], x.context) for x in self.items
        ]
        return Probes(items, self.layers, self.hidden_size)

    def score(self, drafter: Drafter[Any]) -> Result:
        firsts = [self.layers.index(tap) * self.hidden_size for tap in drafter.taps]
        columns = np.add.outer(firsts, np.arange(self.hidden_size)).ravel()
        scores, passes, times = [], [], []
        for probe in self.items:
            context, due = drafter.new_context(), 0
            drafter.extend(context, [chunk[:, columns] for chunk in probe.prompt])
            for place, features in enumerate(probe.features):
                started = time.perf_counter()
                (draft,) = drafter.draft([context], [probe.context + probe.answer[: place + 1]])
                times.append(time.perf_counter() - started)
                scores.append(_judge(draft, probe.answer[place:]))
                drafter.extend(context, [features[:, columns]])
                if place == due:
                    passes.append(1 + scores[-1][1])
                    due += passes[-1]
        logs, accepted = np.array(scores).T
        finite, logs = bool(np.isfinite(logs).all()), np.nan_to_num(logs, nan=LEAST_LOG)
        return Result(float(np.mean(passes)), logs, accepted, finite, float(np.median(times)))


def _is_positive(samples: Array) -> bool:
    return bool(samples.mean() > _STANDARD_ERRORS * samples.std() / math.sqrt(len(samples)))


def _judge(draft: Draft, text: Sequence[int]) -> tuple[float, int]:
    logs, accepted = [], 0
    for index in range(min(draft.depth, len(text) - 1)):
        if index >= _SCORED_DEPTH and accepted < index:
            break
        tokens, logits = draft.candidates(text[: index + 1])
        if not math.isfinite(logits.max()):
            return math.nan, 0
        accepted += accepted == index and tokens[logits.argmax()] == text[index + 1]
        logs.append(log_probability(text[index + 1], tokens, logits))
    return float(np.mean(logs[:_SCORED_DEPTH])), int(accepted)

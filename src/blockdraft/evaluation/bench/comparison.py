"""Running the same requests in several modes, interleaved, and summing up what happened."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from blockdraft.engine.request import Request
from blockdraft.evaluation.bench.modes import Mode, Outcome
from blockdraft.text.loops import is_loop

BASELINE = "plain"
Trial = dict[str, Outcome]  # One request's outcome in each mode.

_POSITIONS = 8


class Comparison:
    """The modes take turns, in a rotating order, because a machine's speed drifts."""

    def __init__(self, modes: Mapping[str, Mode]) -> None:
        self._modes, self._order = modes, list(modes)

    def run(self, requests: Sequence[Request]) -> list[Trial]:
        """A trial for each of these requests, which run at the same time."""
        outcomes = {name: self._modes[name](requests) for name in self._order}
        self._order.append(self._order.pop(0))
        return [{name: outcomes[name][i] for name in self._modes} for i in range(len(requests))]


@dataclass(frozen=True)
class Score:
    """A mode's results. From `tokens_per_second` on they leave loops out, so may be unknown."""

    different_outputs: int
    first_token_seconds: float
    end_to_end_seconds: float
    tokens_per_second: float | None = None
    speedup: float | None = None
    interval: tuple[float, float] | None = None  # Of the speed-up: 95%, over prompts.
    tau: float | None = None
    acceptance: list[float] = field(default_factory=list)  # Passes that accept 1, 2, ... guesses.
    step_shares: dict[str, float] = field(default_factory=dict)  # Of a plain step.


def counted(trials: Sequence[Trial]) -> list[Trial]:
    return [t for t in trials if t[BASELINE].passes and not is_loop(t[BASELINE].token_ids or ())]


def differs(trial: Trial, mode: str) -> bool:
    own, plain = trial[mode], trial[BASELINE]
    return own.text != plain.text if own.token_ids is None else own.token_ids != plain.token_ids


def score(sets: Sequence[Sequence[Trial]], mode: str) -> Score:
    """Each set's tokens over its time, then the mean over the sets."""
    every = [trial for trials in sets for trial in trials]
    always = (
        sum(differs(trial, mode) for trial in every),
        fmean(trial[mode].first_token_seconds for trial in every),
        fmean(trial[mode].seconds for trial in every),
    )
    if not (kept := [trials for trials in map(counted, sets) if trials]):
        return Score(*always)
    speedup = fmean(_speedup(trials, mode) for trials in kept)
    rate = fmean(_rate(trial[mode] for trial in trials) for trials in kept)
    timed = (*always, rate, speedup, _interval(kept, mode, speedup))

    lengths = [np.array([n for trial in trials for n in trial[mode].passes]) for trials in kept]
    if not all(map(len, lengths)):
        return Score(*timed)
    acceptance = [fmean((x > n).mean() for x in lengths) for n in range(1, _POSITIONS + 1)]
    shares = _step_shares([trial for trials in kept for trial in trials], mode)
    return Score(*timed, fmean(x.mean() for x in lengths), acceptance, shares)


def _rate(outcomes: Iterable[Outcome]) -> float:
    tokens, seconds = np.sum([(x.tokens - 1, x.decode_seconds) for x in outcomes], axis=0)
    return float(tokens / max(seconds, 1e-9))


def _speedup(trials: Sequence[Trial], mode: str) -> float:
    return _rate(trial[mode] for trial in trials) / _rate(trial[BASELINE] for trial in trials)


def _interval(sets: Sequence[list[Trial]], mode: str, mean: float) -> tuple[float, float] | None:
    """Student's, with each set's variance from leaving out one timing at a time."""
    variance, freedom = 0.0, 0
    for trials in sets:
        groups = dict.fromkeys(trial[mode].group for trial in trials)
        if len(groups) < 2:
            return None
        without = [_speedup([t for t in trials if t[mode].group is not x], mode) for x in groups]
        variance += (len(groups) - 1) * float(np.var(without)) / len(sets) ** 2
        freedom += len(groups) - 1
    quantile = 1.96 + 2.4 / freedom + 2.8 / freedom**2 + 5.5 / freedom**4  # Within 2% of t's.
    factor = math.exp(quantile * math.sqrt(variance) / mean)  # A ratio's error is relative.
    return mean / factor, mean * factor


def _step_shares(trials: Sequence[Trial], mode: str) -> dict[str, float]:
    def per_pass(name: str) -> dict[str, float]:
        seconds: Counter[str] = Counter()
        for trial in trials:
            seconds.update(trial[name].parts)
        passes = sum(len(trial[name].passes) for trial in trials)
        return {part: total / passes for part, total in seconds.items()}

    own, plain = per_pass(mode), sum(per_pass(BASELINE).values())
    if not ("verify" in own and plain):
        return {}
    drafting = min(own["draft"], own["propose"])
    parts = {"verify": own["verify"], "draft": drafting, "tree": own["propose"] - drafting}
    return {part: seconds / plain for part, seconds in (parts | {"accept": own["accept"]}).items()}

"""A quick comparison of some proposers with plain decoding."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from blockdraft.api.loading import Model
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.request import Request
from blockdraft.evaluation.bench.comparison import BASELINE, Comparison, Trial, score
from blockdraft.evaluation.bench.modes import local

_LEAST_PROMPTS = 2
_CLEAR_GAIN = 1.05


@dataclass(frozen=True)
class Result:
    speedup: float  # Over plain decoding.
    tau: float
    prompts: int

    def beats(self, other: "Result") -> bool:
        """Timings are noisy, so it has to take fewer passes too."""
        return min(self.speedup / other.speedup, self.tau / other.tau) >= _CLEAR_GAIN


def race(
    model: Model, proposers: Mapping[str, Proposer], requests: Iterable[Request], seconds: float
) -> dict[str, Result]:
    """Takes about `seconds`. Without an answer that can be timed, there are no results."""
    modes = {mode: local(model, x) for mode, x in {BASELINE: Proposer(), **proposers}.items()}
    comparison, deadline = Comparison(modes), time.monotonic() + seconds
    trials: list[Trial] = []
    for request in requests:
        if len(trials) >= _LEAST_PROMPTS and time.monotonic() > deadline:
            break
        trials += comparison.run([request])
    scores = {mode: score([trials], mode) for mode in proposers if trials}
    results = {
        mode: Result(x.speedup, x.tau, len(trials))
        for mode, x in scores.items()
        if x.speedup and x.tau
    }
    return results if len(results) == len(proposers) else {}

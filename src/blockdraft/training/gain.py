"""What a drafter adds to lookup, which needs no training, on prompts that it has not seen."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blockdraft.api.loading import Model
from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.request import Request
from blockdraft.evaluation.bench.comparison import BASELINE, Comparison, Trial, score
from blockdraft.evaluation.bench.modes import local
from blockdraft.training.data.corpus import Example

_MEASURED_TOKENS = 96
_LEAST_PROMPTS, _MOST_PROMPTS = 2, 24
_CLEAR_GAIN = 1.05


@dataclass(frozen=True)
class Result:
    speedup: float  # Over plain decoding.
    tau: float

    def beats(self, other: "Result") -> bool:
        """Timings are noisy, so it has to take fewer passes too."""
        return min(self.speedup / other.speedup, self.tau / other.tau) >= _CLEAR_GAIN


@dataclass(frozen=True)
class Gain:
    prompts: int
    drafter: Result  # With lookup, as by default.
    lookup: Result
    rival: Result | None = None  # Of the drafter that the model had before.

    @property
    def helps(self) -> bool:
        return self.drafter.beats(self.lookup)

    def describe(self) -> str:
        ours, lookup = self.drafter.speedup, self.lookup.speedup
        verdict = f"is {ours / lookup:.2f}× as fast as" if self.helps else "gains nothing over"
        return (
            f"on {self.prompts} held-out prompts this drafter {verdict} lookup alone "
            f"({ours:.2f}× plain decoding with it, and {lookup:.2f}× without)"
        )


def measure_gain(
    model: Model, drafter: Path, rival: Path | None, examples: Sequence[Example], seconds: float
) -> Gain | None:
    """Takes about `seconds`. Without an answer that can be timed, there is no result."""
    names: dict[str, Path | str | None] = {"drafter": drafter, "lookup": "lookup", "rival": rival}
    proposers = {mode: model.proposer(name) for mode, name in names.items() if name}
    modes = {mode: local(model, x) for mode, x in ({BASELINE: Proposer()} | proposers).items()}
    comparison, deadline = Comparison(modes), time.monotonic() + seconds
    trials: list[Trial] = []
    for example in examples[:_MOST_PROMPTS]:
        if len(trials) >= _LEAST_PROMPTS and time.monotonic() > deadline:
            break
        prompt = example.tokens[: example.prompt_length].tolist()
        trials += comparison.run([Request(prompt, _MEASURED_TOKENS, eos_tokens=model.eos_tokens)])
    scores = [score([trials], mode) for mode in proposers if trials]
    results = [Result(x.speedup, x.tau) for x in scores if x.speedup and x.tau]
    return Gain(len(trials), *results) if len(results) == len(proposers) else None

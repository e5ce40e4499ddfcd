"""What a drafter adds to the sources that need no training, on prompts that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blockdraft.api.loading import Model
from blockdraft.api.options import model_rules
from blockdraft.engine.request import Request
from blockdraft.evaluation.bench.race import Result, race
from blockdraft.training.data.corpus import Example

_MEASURED_TOKENS = 96
_MOST_PROMPTS = 24


@dataclass(frozen=True)
class Gain:
    baseline: str  # The sources that need no training, in words.
    drafter: Result  # Together with those, as by default.
    untrained: Result
    rival: Result | None = None  # Of the drafter that the model had before.

    @property
    def helps(self) -> bool:
        return self.drafter.beats(self.untrained)

    def describe(self) -> str:
        ours, base = self.drafter.speedup, self.untrained.speedup
        verdict = f"is {ours / base:.2f}× as fast as" if self.helps else "gains nothing over"
        return (
            f"on {self.drafter.prompts} held-out prompts this drafter {verdict} {self.baseline} "
            f"({ours:.2f}× plain decoding with it, and {base:.2f}× without)"
        )


def measure_gain(
    model: Model, drafter: Path, rival: Path | None, examples: Sequence[Example], seconds: float
) -> Gain | None:
    """Takes about `seconds`. Without an answer that can be timed, there is no result."""
    drafting = model.drafting
    small = drafting.untrained("auto")  # The modes take turns, so they can share it.
    proposers = {"untrained": drafting.combined(*small)}
    for mode, path in {"drafter": drafter, "rival": rival}.items():
        if path:
            proposers[mode] = drafting.combined(drafting.block_source(path), *small)
    prompts = (x.tokens[: x.prompt_length].tolist() for x in examples[:_MOST_PROMPTS])
    requests = (
        Request(x, _MEASURED_TOKENS, eos_tokens=model.eos_tokens, rules=model_rules(model))
        for x in prompts
    )
    results = race(model, proposers, requests, seconds)
    baseline = "the draft model with lookup" if small else "lookup alone"
    return Gain(baseline, **results) if results else None

"""How likely a guess is to be the target's next token, learnt as the text goes.

The guesses at a node compete in a softmax with "none of them", whose score is zero. A guess's
score is a weighted sum of its evidence. Every token of output is a training example.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from blockdraft.engine.tree import Source

_LEARNING_RATE = 0.02
_BIAS_RATE = 0.2


def _matches(*weights: float) -> dict[str, float]:
    return {f"match{n}": w for n, w in zip((1, 2, 3, 4, 6, 9, 14), weights, strict=True)}


# Starting weights, for each way of choosing tokens and each mix of sources.
# benchmarks/tuning/calibrate.py fits them, and guesses.py says what the evidence is.
_PRIOR = {
    "greedy.lookup": _matches(-0.8, 0.1, 0.4, 0.7, 1, 1.2, 2.6)
    | {"share": 0.6, "repeats": 1, "older": -0.3, "quoted": -0.1, "rare": 0.1, "rare_match": 0.9},
    "sampled.lookup": _matches(-1.3, -0.5, -0.1, 0.4, 0.5, 1, 2.2)
    | {"share": 0.4, "repeats": 0.9, "older": -0.4, "quoted": 0.2, "rare": -1, "rare_match": 0.5}
    | {"noise": 0.2},
    "greedy.drafter": _matches(1.6, 2.5, 2.7, 3, 3.3, 3.5, 4.7)
    | {"share": 0.2, "repeats": 1, "older": -0.4, "quoted": 0.6, "rare": 1.6, "rare_match": 1.3}
    | {"first": -1, "later": -1, "unlisted": 0.8, "seen": 0.8}
    | {"odds": 2.6, "matched_odds": -0.9, "long_odds": -0.7},
    "sampled.drafter": _matches(1.9, 2.5, 2.9, 3.2, 3.5, 3.9, 4.5)
    | {"share": 0.2, "repeats": 0.7, "older": -0.4, "quoted": 0.4, "rare": 1.1, "rare_match": 1.5}
    | {"first": -1.7, "later": -1.8, "unlisted": -0.3, "seen": 0.7, "noise": 0.2}
    | {"odds": 0.7, "matched_odds": 0.1, "long_odds": -0.2}
    | {"noisy_odds": 1.3, "matched_noisy_odds": -0.7, "long_noisy_odds": -0.4},
}


@dataclass(slots=True)
class Guess:
    token: int
    source: Source
    evidence: dict[str, float] = field(default_factory=dict)
    order: int = 0  # Of lookup's match; 0 without one.
    probability: float = 0.0  # Given that its parent is accepted.


class Calibrator:
    """The weights for one mode of `_PRIOR`."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.weights = dict(_PRIOR[mode])
        self._bias = 0.0  # Every score starts from it. It follows how predictable the text is now.

    def rate(self, guesses: Sequence[Guess]) -> None:
        weights, total = self.weights, 1.0
        for guess in guesses:
            score = self._bias
            for name, value in guess.evidence.items():
                score += weights.get(name, 0.0) * value
            guess.probability = math.exp(min(score, 30))
            total += guess.probability
        for guess in guesses:
            guess.probability /= total

    def learn(self, guesses: Sequence[Guess], token: int) -> None:
        weights = self.weights
        for guess in guesses:
            error = (guess.token == token) - guess.probability
            self._bias += _BIAS_RATE * error
            step = _LEARNING_RATE * error
            for name, value in guess.evidence.items():
                weights[name] = weights.get(name, 0.0) + step * value


class Calibration:
    def __init__(self) -> None:
        self._models = {mode: Calibrator(mode) for mode in _PRIOR}

    def model(self, *, greedy: bool, drafted: bool) -> Calibrator:
        return self._models[
            ("greedy" if greedy else "sampled") + (".drafter" if drafted else ".lookup")
        ]

"""How likely a guess is to be the target's next token, learnt as the text goes.

The guesses at a node compete in a softmax with "none of them", whose score is zero. A guess's
score is a weighted sum of every source's evidence. Every token of output is a training example.
Each source brings its starting weights, which benchmarks/tuning/calibrate.py fits.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from blockdraft.engine.propose.sources.base import Evidence, Guess, GuessSource, Opinion

_LEARNING_RATE = 0.02
_BIAS_RATE = 0.2


class Mix:
    """The weights for nodes of which just these sources have an opinion."""

    def __init__(self, sources: Sequence[GuessSource], greedy: bool) -> None:
        self.sources, self.greedy = sources, greedy
        models = sum(source.is_model for source in sources)
        self.weights = [dict(x.prior(greedy=greedy, models=models)) for x in sources]
        self.bias = 0.0  # Every score starts from it. It follows how predictable the text is now.


class Rating(NamedTuple):
    mix: Mix
    guesses: list[Guess]
    evidence: list[Sequence[Evidence]]  # By source, then by guess.

    def learn(self, token: int) -> None:
        errors = [(guess.token == token) - guess.probability for guess in self.guesses]
        self.mix.bias += _BIAS_RATE * sum(errors)
        for weights, by_guess in zip(self.mix.weights, self.evidence, strict=True):
            for error, evidence in zip(errors, by_guess, strict=True):
                step = _LEARNING_RATE * error
                for name, value in evidence.items():
                    weights[name] = weights.get(name, 0.0) + step * value


class Calibrator:
    def __init__(self) -> None:
        self._mixes: dict[tuple[object, ...], Mix] = {}

    def rate(self, opinions: Mapping[GuessSource, Opinion], *, greedy: bool) -> Rating:
        """All that these opinions offer, with probabilities."""
        if not (mix := self._mixes.get(key := (greedy, *opinions))):
            mix = self._mixes[key] = Mix(list(opinions), greedy)
        offered: dict[int, Guess] = {}
        for opinion in opinions.values():
            opinion.offer(offered)
        guesses, total = list(offered.values()), 1.0
        evidence = [opinion.evidence(guesses) for opinion in opinions.values()]
        for place, guess in enumerate(guesses):
            score = mix.bias
            for weights, by_guess in zip(mix.weights, evidence, strict=True):
                for name, value in by_guess[place].items():
                    score += weights.get(name, 0.0) * value
            guess.probability = math.exp(min(score, 30))
            total += guess.probability
        for guess in guesses:
            guess.probability /= total
        return Rating(mix, guesses, evidence)

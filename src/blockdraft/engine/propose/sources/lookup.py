"""Guessing from the text so far: what followed the same tokens earlier?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blockdraft._kernels import Grams
from blockdraft.engine.propose.sources.base import Evidence, Gram, Guess, GuessSource, Opinion
from blockdraft.engine.protocols import Features
from blockdraft.engine.request import Job

# The lengths of match that are told apart. Work per token is proportional to their number.
ORDERS = (1, 2, 3, 4, 6, 9, 14)
_SPARING_ORDER = 6
_MEAN_NOISE = 0.577
_USUAL_RARITY = 0.7


def _matches(*weights: float) -> dict[str, float]:
    return {f"match{n}": weight for n, weight in zip(ORDERS, weights, strict=True)}


# By whether the choice is greedy, and whether a model has an opinion too.
_PRIORS = {
    (True, False): _matches(-0.8, 0.1, 0.4, 0.7, 1, 1.2, 2.6)
    | {"share": 0.6, "repeats": 1, "older": -0.3, "quoted": -0.1, "rare": 0.1, "rare_match": 0.9},
    (False, False): _matches(-1.3, -0.5, -0.1, 0.4, 0.5, 1, 2.2)
    | {"share": 0.4, "repeats": 0.9, "older": -0.4, "quoted": 0.2, "rare": -1, "rare_match": 0.5}
    | {"noise": 0.2},
    (True, True): _matches(1.6, 2.5, 2.7, 3, 3.3, 3.5, 4.7)
    | {"share": 0.2, "repeats": 1, "older": -0.4, "quoted": 0.6, "rare": 1.6, "rare_match": 1.3},
    (False, True): _matches(1.9, 2.5, 2.9, 3.2, 3.5, 3.9, 4.5)
    | {"share": 0.2, "repeats": 0.7, "older": -0.4, "quoted": 0.4, "rare": 1.1, "rare_match": 1.5}
    | {"noise": 0.2},
}


def rarity(token: int) -> float:
    """From 0 to about 1. Most tokenizers number their tokens from common to rare."""
    return math.log(token + 2) / 10


class Match(NamedTuple):
    token: int
    order: int  # How many tokens before it matched.
    count: int  # type: ignore[assignment]  # How often it has lately followed them,
    total: int  # out of how many occurrences.
    position: int  # Where it last did.


class Lookup:
    def __init__(self) -> None:
        self.suffix: Gram = ()
        self._grams = Grams(ORDERS)

    def extend(self, tokens: Sequence[int]) -> None:
        self._grams.extend(tokens)
        self.suffix = (*self.suffix, *tokens[-ORDERS[-1] :])[-ORDERS[-1] :]

    def has_match(self, suffix: Gram, order: int) -> bool:
        return self._grams.has(suffix[-order:])

    def matches(self, suffix: Gram) -> list[Match]:
        """What followed the longest known end of `suffix`, the most recent first."""
        return [*map(Match._make, self._grams.followers(suffix))]


@dataclass(slots=True)
class _Matched(Opinion):
    matches: list[Match]
    by_token: dict[int, dict[str, float]]

    def offer(self, guesses: dict[int, Guess]) -> None:
        for token, order, *_ in self.matches:
            guesses.setdefault(token, Guess(token, "lookup")).order = order

    def evidence(self, guesses: Sequence[Guess]) -> list[Evidence]:
        return [self.by_token.get(guess.token, {}) for guess in guesses]


class LookupSource(GuessSource):
    name = "lookup"

    def __init__(self) -> None:
        self._lookups: dict[Job, Lookup] = {}
        self._sparing = False

    def prior(self, *, greedy: bool, models: int) -> Evidence:
        return _PRIORS[greedy, models > 0]

    def open(self, job: Job) -> None:
        self._lookups[job] = Lookup()
        self._lookups[job].extend(job.tokens)

    def close(self, job: Job) -> None:
        self._lookups.pop(job, None)

    def observe(self, job: Job, tokens: Sequence[int], features: Features) -> None:
        self._lookups[job].extend(tokens)

    def begin(self, jobs: Sequence[Job], *, sparing: bool) -> Sequence[Job]:
        self._sparing = sparing
        return jobs

    def opinion(self, job: Job, path: Gram) -> Opinion | None:
        lookup, request = self._lookups[job], job.request
        suffix = (lookup.suffix + path[1:])[-ORDERS[-1] :]
        if self._sparing and not lookup.has_match(suffix, _SPARING_ORDER):
            return None
        matches = lookup.matches(suffix)
        by_token = {
            match.token: {
                f"match{match.order}": 1.0,
                "rare_match": rarity(max(suffix[-match.order :])) - _USUAL_RARITY,
                "rare": rarity(match.token) - _USUAL_RARITY,
                "share": math.log(match.count / match.total),
                "repeats": min(math.log(match.count), 2.0),
                "older": float(rank),
                "quoted": float(match.position < len(request.prompt)),
            }
            for rank, match in enumerate(matches)
        }
        if matches and not request.sampling.greedy:
            # The noise that the target will add to each token's logit is known in advance.
            tokens, position = np.array(list(by_token)), len(job.tokens) + len(path) - 1
            noise = request.sampling.perturb(tokens, np.zeros(len(tokens), np.float32), position)
            for evidence, value in zip(by_token.values(), noise.tolist(), strict=True):
                evidence["noise"] = value - _MEAN_NOISE
        return _Matched(matches, by_token)

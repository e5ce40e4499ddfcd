"""The opinion of any model: logits for some tokens."""

import math
from collections.abc import Container, Sequence

from blockdraft._kernels import favourites
from blockdraft.arrays import Floats, Ints
from blockdraft.engine.propose.sources.base import Gram, Guess, Opinion
from blockdraft.engine.propose.sources.lookup import rarity
from blockdraft.engine.request import Job
from blockdraft.engine.tree import Source

_OFFERED = 4
_LEAST_PROBABILITY = 1e-4
_ODDS_SCALE = 1 / 3  # Brings log odds to the size of the other evidence, for even learning.
_ODDS = ("odds", "matched_odds", "long_odds")
_NOISY_ODDS = ("noisy_odds", "matched_noisy_odds", "long_noisy_odds")


class NotFinite(ArithmeticError):
    def __init__(self) -> None:
        super().__init__(
            "its logits are not finite; check its weights, or run the model in bfloat16 or float32"
        )


class Distribution(Opinion):
    """`seen` holds the tokens of the job's text."""

    def __init__(
        self,
        source: Source,
        job: Job,
        path: Gram,
        tokens: Ints,
        logits: Floats,
        seen: Container[int],
    ) -> None:
        sampling, position = job.request.sampling, len(job.tokens) + len(path) - 1
        self._source, self._seen = source, seen
        self._listed = "later" if len(path) > 1 else "first"
        self._kinds = (_ODDS,) if sampling.greedy else (_ODDS, _NOISY_ODDS)
        self._arrays = tokens, logits, sampling.perturb(tokens, logits, position)
        self._favourites = favourites(*self._arrays, _OFFERED, ())
        if not self._favourites:
            raise NotFinite

    def offer(self, guesses: dict[int, Guess]) -> None:
        for token in self._favourites:
            if token not in guesses:
                guesses[token] = Guess(token, self._source)

    def evidence(self, guesses: Sequence[Guess]) -> list[dict[str, float]]:
        shares = self._favourites
        if len(guesses) > len(shares):
            shares = favourites(*self._arrays, _OFFERED, [guess.token for guess in guesses])
        found = [{self._listed if x.token in shares else "unlisted": 1.0} for x in guesses]
        for kind, (name, matched, long) in enumerate(self._kinds):
            rest = max(1 - sum([x[kind] for x in shares.values()]), 0) + 10 * _LEAST_PROBABILITY
            for guess, evidence in zip(guesses, found, strict=True):
                share = shares.get(guess.token, (0, 0))[kind] + _LEAST_PROBABILITY
                evidence[name] = odds = math.log(share / rest) * _ODDS_SCALE
                if guess.order:  # The longer a match, the less a model's word counts.
                    evidence["matched"] = 1.0
                    evidence[matched], evidence[long] = odds, odds * math.log(guess.order) / 2
                elif guess.token in self._seen:
                    evidence["seen"] = rarity(guess.token)
        return found

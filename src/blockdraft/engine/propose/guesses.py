"""The candidates for the token after a node, from the drafter and from lookup, with evidence."""

import math
from collections.abc import Container

import numpy as np

from blockdraft._kernels import favourites
from blockdraft.arrays import Floats, Ints
from blockdraft.engine.propose.calibration import Guess
from blockdraft.engine.propose.lookup import Gram, Lookup
from blockdraft.engine.sampling import Sampling

_DRAFTED_GUESSES = 4
_LEAST_PROBABILITY = 1e-4
_ODDS_SCALE = 1 / 3  # Brings log odds to the size of the other evidence, for even learning.
_MEAN_NOISE = 0.577
_USUAL_RARITY = 0.7


def _rarity(token: int) -> float:
    """From 0 to about 1. Most tokenizers number their tokens from common to rare."""
    return math.log(token + 2) / 10


def matched_guesses(lookup: Lookup, suffix: Gram, prompt_length: int) -> dict[int, Guess]:
    guesses = {}
    for rank, match in enumerate(lookup.matches(suffix)):
        evidence = {
            f"match{match.order}": 1.0,
            "rare_match": _rarity(max(suffix[-match.order :])) - _USUAL_RARITY,
            "rare": _rarity(match.token) - _USUAL_RARITY,
            "share": math.log(match.count / match.total),
            "repeats": min(math.log(match.count), 2.0),
            "older": float(rank),
            "quoted": float(match.position < prompt_length),
        }
        guesses[match.token] = Guess(match.token, "lookup", evidence, match.order)
    return guesses


def add_noise(guesses: dict[int, Guess], sampling: Sampling, position: int) -> None:
    """The noise that the target will add to each token's logit is known in advance."""
    tokens = np.array(list(guesses))
    noise = sampling.perturb(tokens, np.zeros(len(tokens), np.float32), position)
    for guess, value in zip(guesses.values(), noise.tolist(), strict=True):
        guess.evidence["noise"] = value - _MEAN_NOISE


def add_drafted(
    guesses: dict[int, Guess],
    tokens: Ints,
    logits: Floats,
    seen: Container[int],
    sampling: Sampling,
    position: int,
    depth: int,
) -> bool:
    """Add the drafter's favourites, and its opinion of every guess, unless it has overflowed."""
    scores = sampling.perturb(tokens, logits, position)
    if not (shares := favourites(tokens, logits, scores, _DRAFTED_GUESSES, list(guesses))):
        return False
    for token in shares:
        if token not in guesses:
            guesses[token] = Guess(
                token, "drafter", {"seen": _rarity(token)} if token in seen else {}
            )
    for token, guess in guesses.items():
        guess.evidence["unlisted" if token not in shares else "later" if depth else "first"] = 1.0

    for kind, name in enumerate(("odds",) if sampling.greedy else ("odds", "noisy_odds")):
        rest = max(1 - sum([pair[kind] for pair in shares.values()]), 0) + 10 * _LEAST_PROBABILITY
        for token, guess in guesses.items():
            share = shares.get(token, (0, 0))[kind] + _LEAST_PROBABILITY
            evidence = guess.evidence
            evidence[name] = odds = math.log(share / rest) * _ODDS_SCALE
            if guess.order:  # The longer a match, the less the drafter's word counts.
                evidence["matched_" + name] = odds
                evidence["long_" + name] = odds * math.log(guess.order) / 2
    return True

"""Guessing from the text so far: what followed the same tokens earlier?"""

from collections.abc import Sequence
from typing import NamedTuple

from blockdraft._kernels import Grams

Gram = tuple[int, ...]

# The lengths of match that are told apart. Work per token is proportional to their number.
ORDERS = (1, 2, 3, 4, 6, 9, 14)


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

    def __contains__(self, token: object) -> bool:
        """Whether the text has this token before its last."""
        return isinstance(token, int) and self._grams.has((token,))

    def extend(self, tokens: Sequence[int]) -> None:
        self._grams.extend(tokens)
        self.suffix = (*self.suffix, *tokens[-ORDERS[-1] :])[-ORDERS[-1] :]

    def has_match(self, suffix: Gram, order: int) -> bool:
        return self._grams.has(suffix[-order:])

    def matches(self, suffix: Gram) -> list[Match]:
        """What followed the longest known end of `suffix`, the most recent first."""
        return [*map(Match._make, self._grams.followers(suffix))]


def extended(suffix: Gram, token: int) -> Gram:
    return (*suffix[1 - ORDERS[-1] :], token)

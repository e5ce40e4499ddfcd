"""Guessing from the text so far: what followed the same tokens earlier?"""

from collections.abc import Iterable
from typing import NamedTuple

Gram = tuple[int, ...]

# The lengths of match that are told apart. Work per token is proportional to their number.
ORDERS = (1, 2, 3, 4, 6, 9, 14)


class Match(NamedTuple):
    token: int
    order: int  # How many tokens before it matched.
    count: int  # type: ignore[assignment]  # How often it has lately followed them,
    total: int  # out of how many occurrences.
    position: int  # Where it last did.


# A gram's occurrences, then token, count and position for each of its last two different followers.
# Plain tuples of numbers cost the garbage collector nothing.
_Followers = tuple[int, int, int, int, int, int, int]
_UNSEEN = (0, -1, 0, 0, -1, 0, 0)


class Lookup:
    def __init__(self) -> None:
        self.suffix: Gram = ()
        self._length = 0
        self._followers: dict[Gram, _Followers] = {}

    def __contains__(self, token: object) -> bool:
        """Whether the text has this token before its last."""
        return (token,) in self._followers

    def extend(self, tokens: Iterable[int]) -> None:
        known = self._followers
        for token in tokens:
            for order in ORDERS:
                if order > len(self.suffix):
                    break
                gram = self.suffix[-order:]
                total, last, count, at, older, older_count, older_at = known.get(gram, _UNSEEN)
                if token != last:
                    older, older_count, older_at, count = (
                        last,
                        count,
                        at,
                        older_count * (token == older),
                    )
                known[gram] = (
                    total + 1,
                    token,
                    count + 1,
                    self._length,
                    older,
                    older_count,
                    older_at,
                )
            self.suffix = extended(self.suffix, token)
            self._length += 1

    def has_match(self, suffix: Gram, order: int) -> bool:
        return suffix[-order:] in self._followers

    def matches(self, suffix: Gram) -> list[Match]:
        """What followed the longest known end of `suffix`, the most recent first."""
        for order in reversed(ORDERS):
            if order <= len(suffix) and (followers := self._followers.get(suffix[-order:])):
                total, recent = followers[0], (followers[1:4], followers[4:])
                return [
                    Match(token, order, count, total, at) for token, count, at in recent if count
                ]
        return []


def extended(suffix: Gram, token: int) -> Gram:
    return (*suffix[1 - ORDERS[-1] :], token)

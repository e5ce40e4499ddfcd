"""Recognising an answer that repeats itself, which would inflate any drafter's acceptance."""

from collections.abc import Sequence

_GRAM = 8
_LEAST_DISTINCT_SHARE = 0.6


def is_loop(tokens: Sequence[int]) -> bool:
    grams = [tuple(tokens[i : i + _GRAM]) for i in range(len(tokens) - _GRAM + 1)]
    return len(set(grams)) < _LEAST_DISTINCT_SHARE * len(grams)

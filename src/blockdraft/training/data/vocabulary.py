"""The tokens that a drafter bothers to guess, and the one that marks its empty slots."""

from collections.abc import Collection, Sequence

import numpy as np

from blockdraft.arrays import Ints
from blockdraft.training.data.corpus import Example

_PROMPT_WEIGHT = 0.2  # Answers repeat their prompts' words, but far from all of them.
_KNOWN_WEIGHT = 20_000


def rank_tokens(examples: Sequence[Example], vocab_size: int, known: Sequence[int] = ()) -> Ints:
    """All token ids, most frequent first. Ties go to lower ids, the commoner in most tokenizers.

    A short warm start sees few tokens, so an earlier ranking, `known`, counts as well.
    """
    counts = np.zeros(vocab_size)
    known = [token for token in known if token < vocab_size]
    counts[known] = _KNOWN_WEIGHT / np.arange(1, len(known) + 1)  # Zipf's law.
    for example in examples:
        # Counting sublinearly keeps one answer's pet word from displacing a common one.
        for part, weight in zip(
            np.split(example.tokens, [example.prompt_length]), (_PROMPT_WEIGHT, 1), strict=True
        ):
            tokens, repeats = np.unique(part, return_counts=True)
            counts[tokens] += weight * np.sqrt(repeats)
    return np.argsort(-counts, kind="stable")


def choose_mask_token(added: Sequence[int], eos_tokens: Collection[int], vocab_size: int) -> int:
    """The last added token, which is usually a spare one; failing that, the last of all."""
    choices: list[int] = [*range(vocab_size), *(token for token in added if token < vocab_size)]
    return next(token for token in reversed(choices) if token not in eos_tokens)

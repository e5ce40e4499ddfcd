"""A trimmed head scores the frequent tokens. The others that a text uses are scored beside it."""

import string
from collections.abc import Callable

import numpy as np

from blockdraft.arrays import Array, Floats, Ints
from blockdraft.engine.protocols import Tokens
from blockdraft.text.tokenizer import Tokenizer

_MEMORY = 1 - 1 / 128  # For each token.


def character_tokens(tokenizer: Tokenizer) -> list[int]:
    """Any text needs digits and punctuation, yet SentencePiece gives them its highest ids."""
    return [token for character in string.printable for token in tokenizer.encode_text(character)]


class RareTokens:
    """The newest `capacity` tokens of one text that the head lacks, and their rows for it.

    Those that any text is `expected` to use come first, as if it had.
    """

    def __init__(
        self,
        is_rare: Array,
        head_rows: Callable[[Ints], Floats],
        capacity: int,
        expected: Tokens = (),
    ) -> None:
        self._is_rare, self._head_rows, self._capacity = is_rare, head_rows, capacity
        self.tokens = np.array([x for x in dict.fromkeys(expected) if is_rare[x]], np.int64)
        self.rows = head_rows(np.append(self.tokens, 0))[:-1]  # No back end reads zero rows.
        self.miss_rate = 0.0  # The share of recent tokens that were neither frequent nor here.

    def note(self, tokens: Tokens) -> None:
        """The text has grown by these. `tokens` and `rows` are replaced, never changed."""
        new: dict[int, None] = {}
        for token in tokens:
            missed = self._is_rare[token] and token not in new and token not in self.tokens
            self.miss_rate += (1 - _MEMORY) * (bool(missed) - self.miss_rate)
            if missed:
                new[token] = None
        if new:
            kept = slice(-self._capacity, None)
            added = np.array(list(new)[kept])
            self.tokens = np.concatenate([self.tokens, added])[kept]
            self.rows = np.concatenate([self.rows, self._head_rows(added)])[kept]

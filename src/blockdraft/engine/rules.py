"""Changes to the target's logits that depend on the output so far.

The engine visits accepted positions one by one, so a rule sees exactly what it would see in
plain decoding and needs to know nothing of trees.
"""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from blockdraft.arrays import Floats


class Rule(Protocol):
    """Belongs to one request."""

    def adjust(self, logits: Floats) -> None:
        """Change the logits of the next token in place."""

    def advance(self, token: int) -> None:
        """This token was chosen."""


@runtime_checkable
class Guide(Protocol):
    """A rule that sometimes knows the next token, as a grammar does."""

    def expected(self, guesses: Sequence[int]) -> int | None:
        """The token that is all but sure to follow, should these tokens be chosen next."""


class Bias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens = np.array(list(biases), np.int64)
        self._biases = np.array(list(biases.values()), np.float32)

    def adjust(self, logits: Floats) -> None:
        logits[self._tokens] += self._biases

    def advance(self, token: int) -> None:
        pass


class Penalties:
    """`repetition` scales the logits of tokens in the prompt or the output, as in transformers, or
    in the last `window` of those, as in llama.cpp. `frequency` and `presence` count the output
    alone, as in OpenAI's API."""

    def __init__(
        self,
        prompt: Sequence[int],
        repetition: float,
        frequency: float,
        presence: float,
        window: int | None = None,
    ) -> None:
        self._repetition, self._frequency, self._presence = repetition, frequency, presence
        self._seen = deque(set(prompt) if window is None else prompt, window)
        self._counts = Counter[int]()

    def adjust(self, logits: Floats) -> None:
        tokens = np.fromiter(self._seen, np.int64)
        seen = logits[tokens]
        logits[tokens] = np.where(seen > 0, seen / self._repetition, seen * self._repetition)
        tokens = np.fromiter(self._counts, np.int64)
        counts = np.fromiter(self._counts.values(), np.float32)
        logits[tokens] = logits[tokens] - self._frequency * counts - self._presence

    def advance(self, token: int) -> None:
        self._seen.append(token)
        self._counts[token] += 1


class Logprob(NamedTuple):
    """Log-probabilities at one position, after the rules and before temperature and cut-offs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]  # The likeliest tokens, the best first.

    @classmethod
    def of(cls, token: int, logits: Floats, count: int) -> "Logprob":
        logs = logits - logits.max()
        logs -= np.log(np.exp(np.maximum(logs, -80)).sum())
        count = min(count, len(logs))
        likeliest = np.argpartition(logs, -count)[-count:].tolist() if count else []
        top = [(other, float(logs[other])) for other in likeliest if logs[other] > -np.inf]
        return cls(token, float(logs[token]), sorted(top, key=lambda pair: (-pair[1], pair[0])))

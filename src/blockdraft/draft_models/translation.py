"""Guessing the target's tokens with a model that has other ones. The two meet in bytes.

Neither's tokens need end where the other's do. So the draft model stays a word behind the text,
and every way in which it could spell that word and the guesses counts, by its probability. What
each way holds beyond them is cut into the target's tokens, and the first of those gets its share.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blockdraft.draft_models.reader import Likely
from blockdraft.draft_models.spelling import Spelling
from blockdraft.draft_models.transcript import Transcript
from blockdraft.draft_models.turns import Turns
from blockdraft.engine.propose.sources.base import Gram
from blockdraft.text.tokenizer import Tokenizer

_LONGEST_WORD = 4  # Tokens.
_UNLISTED = 1e-3  # The probability of a token that was read, though it was not among the likely.
_LEAST_SHARE = 0.004  # Of a continuation that is worth cutting into tokens.
# A model that needs more tokens than this for each of the target's does not know the script.
_MOST_TOKENS_EACH, _FLUENCY_MEMORY = 2.0, 0.8


class Translator:
    """What all jobs share."""

    def __init__(self, target: Tokenizer, draft: Tokenizer, endings: frozenset[int]) -> None:
        """`endings` are the draft model's end tokens."""
        self.target, self.draft, self.endings = Spelling(target), Spelling(draft), endings
        self.turns = Turns(target, self.target, draft)


class _Way(NamedTuple):
    """The draft model's tokens, as far as the end of a text or past it."""

    probability: float
    branch: Gram
    beyond: bytes


class Translation(Transcript):
    def __init__(self, translator: Translator, prompt: Sequence[int]) -> None:
        self._target, self._draft = translator.target, translator.draft
        self._endings, self._newest = translator.endings, prompt[-1]
        settled, self._word = translator.turns.retell(self._target.text(prompt))
        super().__init__(settled)
        self._word_tokens = self._advance()
        self._tokens_each = 1.8  # Lately, for each of the target's. The first ones decide.

    @property
    def is_fluent(self) -> bool:
        return self._tokens_each <= _MOST_TOKENS_EACH

    def extend(self, tokens: Sequence[int]) -> None:
        before, text = len(self.settled) + self._word_tokens, self._target.text(tokens)
        self._word, self._newest = self._word + text, tokens[-1]
        self._word_tokens = self._advance()
        spent = len(self.settled) + self._word_tokens - before
        each = 1 if text.isascii() else spent / len(tokens)  # Digits are dear, but no other script.
        self._tokens_each += (1 - _FLUENCY_MEMORY ** len(tokens)) * (each - self._tokens_each)

    def unread(self, guesses: Gram) -> Gram | None:
        text = self._word + self._target.text(guesses)
        if (usual := self._draft.unfinished(text)) not in self.known:
            return usual
        return max((x for x in self._ways(text) if not x.beyond), default=(0, None))[1]

    def following(self, guesses: Gram) -> Likely:
        ways = [*self._ways(self._word + self._target.text(guesses))]
        total = sum(way.probability for way in ways)
        if 2 * sum(way.probability for way in ways if way.beyond) <= total:
            return {}
        shares: Likely = defaultdict(float)
        previous = guesses[-1] if guesses else self._newest
        for way in ways:
            if way.beyond and way.probability >= _LEAST_SHARE * total:
                self._cut(way._replace(probability=way.probability / total), previous, shares)
        return shares

    def learn(self, branch: Gram, results: Sequence[Likely]) -> None:
        listed = [{x: p for x, p in likely.items() if p > _UNLISTED} for likely in results]
        super().learn(branch, listed)
        for end, token in enumerate(branch):
            self.known[branch[:end]].setdefault(token, _UNLISTED)

    def _advance(self) -> int:
        """Settle all but the last word, with the space before it. Returns that word's tokens."""
        tokens = self._draft.unfinished(self._word)
        pieces = [*map(self._draft.piece, tokens[-_LONGEST_WORD:])]
        starts = [n for n in range(1, len(pieces)) if _parts(pieces[n - 1], pieces[n])]
        word = pieces[max(starts, default=0) :]
        self._settle(tokens[: len(tokens) - len(word)])
        self._word = b"".join(word)
        return len(word)

    def _ways(self, text: bytes) -> Iterator[_Way]:
        """One that holds nothing beyond the text has yet to be read."""
        piece_of, stack = self._draft.piece, [(1.0, tuple[int, ...](), text)]
        while stack:
            probability, branch, rest = stack.pop()
            if branch not in self.known and not rest:
                yield _Way(probability, branch, b"")
            for token, share in self.known.get(branch, {}).items():
                if not (piece := piece_of(token)):
                    continue
                if rest.startswith(piece):
                    stack.append((probability * share, (*branch, token), rest[len(piece) :]))
                # Guessing the end would save no pass.
                elif piece.startswith(rest) and token not in self._endings:
                    yield _Way(probability * share, (*branch, token), piece[len(rest) :])

    def _cut(self, way: _Way, previous: int, shares: Likely) -> None:
        """Give a way's probability to the target's token that it begins with."""
        left, branch, text = way
        for token, share in self.known.get(branch, {}).items():
            piece, share = self._draft.piece(token), share * way.probability
            if share >= _LEAST_SHARE and not _parts(text, piece) and token not in self._endings:
                self._cut(_Way(share, (*branch, token), text + piece), previous, shares)
                left -= share
        first = self._target.following(None if text.startswith(b" ") else previous, text)
        if first is not None and left > 0:
            shares[first] += left


def _parts(before: bytes, after: bytes) -> bool:
    """Whether every tokenizer ends a token between these."""
    return after.startswith(b" ") and not before[-1:].isspace()

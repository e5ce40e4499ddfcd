"""Engines disagree on whether a drafter's embeddings are scaled as its target's are.

If its config does not say, it drafts the first tokens both ways, and the better way stays.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blockdraft.arrays import Floats, Ints
from blockdraft.engine.protocols import Draft, Features, Tokens

logger = logging.getLogger(__name__)

LEAST_LOG = -8.0  # For a token that is not among a draft's candidates.
_SCORED_DRAFTS = 48


def log_probability(token: int, candidates: Ints, logits: Floats) -> float:
    if not math.isfinite(logits.max()):
        return LEAST_LOG
    weights = np.exp(logits - logits.max())
    return math.log(weights[candidates == token].sum() / weights.sum() + math.exp(LEAST_LOG))


@dataclass
class _Context:
    inner: Any
    position: int = 0  # Of the token that was last guessed.
    guesses: dict[float, tuple[Ints, Floats]] = field(default_factory=dict)  # By scale.


class ScaleTrial:
    def __init__(self, drafter: Any, scales: Sequence[float]) -> None:
        """`drafter` is a back end's block drafter, whose `draft` also takes a scale."""
        self._drafter, self.taps, self.window = drafter, drafter.taps, drafter.window
        self._scores = dict.fromkeys(scales, 0.0)
        self._scored = 0

    @property
    def leader(self) -> float:
        return max(self._scores, key=self._scores.__getitem__)

    def new_context(self) -> _Context:
        return _Context(self._drafter.new_context())

    def extend(self, context: _Context, chunks: Sequence[Features]) -> None:
        self._drafter.extend(context.inner, chunks)

    def draft(
        self, contexts: Sequence[_Context], texts: Sequence[Tokens], depth: int | None = None
    ) -> Sequence[Draft]:
        for context, text in zip(contexts, texts, strict=True):
            self._score(context, text)
        undecided, drafts = self._scored < _SCORED_DRAFTS, dict[float, Sequence[Draft]]()
        for scale in self._scores if undecided else [self.leader]:
            drafts[scale] = self._drafter.draft([x.inner for x in contexts], texts, depth, scale)
        for index, (context, text) in enumerate(zip(contexts, texts, strict=True)):
            context.position = len(text)
            if undecided:
                context.guesses = {x: drafts[x][index].candidates(text[-1:]) for x in drafts}
        return drafts[self.leader]

    def _score(self, context: _Context, text: Tokens) -> None:
        if not context.guesses or context.position >= len(text) or self._scored == _SCORED_DRAFTS:
            return
        for scale, guesses in context.guesses.items():
            self._scores[scale] += log_probability(text[context.position], *guesses)
        self._scored += 1
        if self._scored == _SCORED_DRAFTS:
            logger.info("the drafter guesses best with an input_embedding_scale of %g", self.leader)

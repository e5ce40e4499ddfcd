"""Decoding with a relay drafter: all that does not depend on the back end.

Its layers run once for a block. Each guess that a tree goes on from then takes one step of the
relay, a small MLP that hands that guess, and the state that made it, to the next slot.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from blockdraft.arrays import Floats, Ints, to_float32
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.rare import RareTokens
from blockdraft.drafters.selector import CANDIDATES, Codebooks
from blockdraft.engine.protocols import Features, Tokens
from blockdraft.models.identity import Tables

CacheT = TypeVar("CacheT")
State = Any  # One row, as the back end's own kind of array.

_RARE_TOKENS = 96  # Of a context, beside the draft vocabulary.


class Scored(NamedTuple):
    """A slot's state, and what the head makes of it."""

    state: State
    places: Ints  # In the draft vocabulary, of the highest logits.
    logits: Floats
    widened: Floats  # Times a row of the target's head, it gives any other token's logit.


@dataclass
class RelayContext(Generic[CacheT]):
    cache: CacheT
    rare: RareTokens
    newest: State = None
    unread: list[Features] = field(default_factory=list)  # They wait for the tokens after them.


class RelayDraft:
    """`step` takes a slot, the token before it and the state that guessed that, if any did."""

    def __init__(
        self,
        slots: Sequence[State],
        step: Callable[[State, int, State | None], Scored],
        vocabulary: Ints,
        context: RelayContext[Any],
    ) -> None:
        self.depth = len(slots)
        self._slots, self._step, self._vocabulary = slots, step, vocabulary
        self._rare_tokens, self._rare_rows = context.rare.tokens, context.rare.rows
        self._scored: dict[tuple[int, ...], Scored] = {}

    def candidates(self, path: Tokens) -> tuple[Ints, Floats]:
        _, places, logits, widened = self._after(tuple(path))
        tokens = np.concatenate([self._vocabulary[places], self._rare_tokens])
        return tokens, np.concatenate([logits, np.vecdot(self._rare_rows, widened)])

    def _after(self, path: tuple[int, ...]) -> Scored:
        if path not in self._scored:
            previous = self._after(path[:-1]).state if len(path) > 1 else None
            self._scored[path] = self._step(self._slots[len(path) - 1], path[-1], previous)
        return self._scored[path]


class RelayDrafter(ABC, Generic[CacheT]):
    """It guesses among the frequent tokens, and among the newest others in each context."""

    def __init__(self, checkpoint: DrafterCheckpoint, target: Tables) -> None:
        self._config, self._target = checkpoint.config, target
        self.taps, self.window = self._config.taps, checkpoint.window
        self._vocabulary = vocabulary = checkpoint.vocabulary(target.identity)
        self._top_k = min(CANDIDATES, len(vocabulary))
        self._is_rare = np.ones(target.identity.vocab_size, bool)
        self._is_rare[vocabulary] = False
        # No softmax notices the rows' mean, which would only use up the digits of 8-bit weights.
        self._mean_row = to_float32(target.head_rows(vocabulary[:1024])).mean(axis=0)
        self._head_proj = checkpoint.tensors.floats("relay.head_proj")

    def new_context(self) -> RelayContext[CacheT]:
        rare = RareTokens(self._is_rare, self._head_rows, _RARE_TOKENS)
        return RelayContext(self._new_cache(), rare)

    def extend(self, context: RelayContext[CacheT], chunks: Sequence[Features]) -> None:
        context.unread += chunks

    def draft(
        self,
        contexts: Sequence[RelayContext[CacheT]],
        texts: Sequence[Tokens],
        depth: int | None = None,
    ) -> list[RelayDraft]:
        for context, text in zip(contexts, texts, strict=True):
            if rows := sum(map(len, context.unread)):
                context.newest = self._read(context.cache, context.unread, np.array(text[-rows:]))
                context.unread = []
                context.rare.note(text[-rows:])
        return [
            RelayDraft(slots, self._step, self._vocabulary, context)
            for slots, context in zip(self._blocks(contexts), contexts, strict=True)
        ]

    def _head_rows(self, tokens: Ints) -> Floats:
        rows: Floats = to_float32(self._target.head_rows(tokens)) - self._mean_row
        return rows

    def _folded_head(self) -> Floats:
        """[draft vocabulary, the drafter's width]"""
        return Codebooks.table(lambda x: self._head_rows(x) @ self._head_proj, self._vocabulary)

    @abstractmethod
    def _new_cache(self) -> CacheT: ...

    @abstractmethod
    def _read(self, cache: CacheT, chunks: Sequence[Features], following: Ints) -> State:
        """Cache rows of context, each fused with the token after it, and return the last."""

    @abstractmethod
    def _blocks(self, contexts: Sequence[RelayContext[CacheT]]) -> Sequence[Sequence[State]]:
        """Each context's slots, after the layers."""

    @abstractmethod
    def _step(self, slot: State, token: int, previous: State | None) -> Scored:
        """The first slot has no `previous`, and goes straight to the head."""

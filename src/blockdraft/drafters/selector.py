"""From a drafter's logits to a Draft, by way of its selector. All back ends share this."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from blockdraft._kernels import rescore
from blockdraft.arrays import Floats, Ints, to_float32
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.engine.protocols import Tokens
from blockdraft.formats.table import Table
from blockdraft.models.identity import Tables

PROJECTION = "candidate_selector.hidden_projection.weight"
CANDIDATES = 32  # Kept for each position by a drafter that has no selector.
_PREPARED_TOKENS = 8192  # For a vocabulary this small, deriving all rows at once is quick.
_TOKENS_PER_CHUNK = 4096


class Slot(NamedTuple):
    """What a back end gives for one position of a block."""

    places: Ints  # In the draft vocabulary, of the highest logits.
    logits: Floats
    projection: Floats  # Of the slot's state, for a gated selector; otherwise empty.


class Codebooks:
    """The selector's two tables: stored, or derived from the target's embedding and head."""

    def __init__(self, checkpoint: DrafterCheckpoint, target: Tables) -> None:
        self._target = target
        tensors, config = checkpoint.tensors, checkpoint.config.selector
        assert config
        self.derived = config.generator_size > 0
        prefix = f"{config.module}."
        names = [name for name in tensors.shapes if self.derived and name.startswith(prefix)]
        self._weights = {name.removeprefix(prefix): tensors.floats(name) for name in names}
        stored = () if self.derived else config.codebooks
        self._tables = [Table(tensors.weight(name)) for name in stored]
        # Beside a head of its own, DSpark keeps successors only for that head's tokens.
        self._listed = None if config.gated else checkpoint.head_tokens

    def predecessors(self, tokens: Ints) -> Floats:
        weights = self._weights
        if not self.derived:
            return self._tables[0][tokens].floats()
        x = to_float32(self._target.embedding_rows(tokens)) - weights["center"]
        x /= np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + 1e-12)
        x = np.maximum(_linear(x, weights["predecessor_up.weight"]), 0)
        return _linear(x, weights["predecessor_down.weight"])

    def successors(self, tokens: Ints) -> Floats:
        if not self.derived:
            listed = self._listed
            if listed is not None:
                tokens = (order := listed.argsort())[listed.searchsorted(tokens, sorter=order)]
            return self._tables[1][tokens].floats()
        return _linear(
            to_float32(self._target.head_rows(tokens)), self._weights["successor.weight"].T
        )

    @staticmethod
    def table(rows: Callable[[Ints], Floats], tokens: Ints) -> Floats:
        """`rows(tokens)` for a whole vocabulary, in bounded working memory."""
        chunks = np.array_split(tokens, -(-len(tokens) // _TOKENS_PER_CHUNK))
        return np.concatenate([rows(chunk) for chunk in chunks])


def _linear(x: Floats, weight: Floats) -> Floats:
    # A matrix product would wake BLAS threads, which then compete with the kernels' own.
    return np.vecdot(weight, x)[None] if len(x) == 1 else x @ weight.T


class Selector:
    """What the drafts of one drafter share."""

    def __init__(self, checkpoint: DrafterCheckpoint, target: Tables) -> None:
        self.config = config = checkpoint.config
        self.vocabulary = vocabulary = checkpoint.vocabulary(target.identity)
        self.top_k = min(config.selector.top_k if config.selector else CANDIDATES, len(vocabulary))
        if config.selector:
            if not (checkpoint.shortcuts.trim or config.selector.gated):
                self.top_k = len(vocabulary)
            codebooks = Codebooks(checkpoint, target)
            self.successors = Codebooks.table(codebooks.successors, vocabulary)
            self._codebooks = codebooks
            self._predecessors: dict[int, Floats] = {}
            if codebooks.derived and len(vocabulary) <= _PREPARED_TOKENS:
                rows = Codebooks.table(codebooks.predecessors, vocabulary)
                self._predecessors = dict(zip(vocabulary.tolist(), rows, strict=True))

    def predecessor(self, token: int) -> Floats:
        if (row := self._predecessors.get(token)) is None:
            known = min(token, self.config.decoder.vocab_size - 1)  # The target may pad further.
            row = self._predecessors[token] = self._codebooks.predecessors(np.array([known]))[0]
        return row


class BlockDraft:
    """One block's output. A position is examined only once a tree reaches it.

    `slot` takes a position and the token before it, which matters to it only if `by_parent`.
    """

    def __init__(
        self,
        selector: Selector,
        depth: int,
        slot: Callable[[int, int], Slot],
        *,
        by_parent: bool = False,
    ) -> None:
        self.depth = depth
        self._selector, self._slot, self._by_parent = selector, slot, by_parent
        self._slots: dict[int, Slot] = {}

    def candidates(self, path: Tokens) -> tuple[Ints, Floats]:
        selector, config, index = self._selector, self._selector.config, len(path) - 1
        if self._by_parent or index not in self._slots:
            self._slots[index] = self._slot(index, path[-1])
        places, logits, projection = self._slots[index]
        if config.logit_scale != 1:
            logits = logits * np.float32(config.logit_scale)
        if cap := config.soft_cap:
            logits = np.tanh(logits / cap) * np.float32(cap)
        if config.selector:
            logits, query = logits.copy(), selector.predecessor(path[-1])
            query = query * projection if config.selector.gated else query
            rescore(logits, selector.successors, places, query)
        return selector.vocabulary[places], logits

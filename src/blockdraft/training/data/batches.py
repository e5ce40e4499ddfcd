"""Which anchors each step trains on: a pure function of the corpus, the recipe and the step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from blockdraft.arrays import Ints
from blockdraft.training.data.corpus import Example
from blockdraft.training.recipe import Recipe

_SPAN = 256  # A piece stays within so many positions, which bounds the context that it reads.


class Piece(NamedTuple):
    """Some anchors of one example."""

    number: int
    starts: Ints


def anchor_positions(example: Example) -> Ints:
    """Every answer token that has another after it."""
    return np.arange(example.prompt_length, len(example.tokens) - 1)


class Batches:
    """An epoch deals each example's anchors into random pieces, and shuffles the pieces."""

    def __init__(self, examples: Sequence[Example], recipe: Recipe) -> None:
        self._examples, self._recipe = examples, recipe
        self._epoch, self._pieces = 0, self._deal(0)

    def __getitem__(self, step: int) -> list[Piece]:
        pieces = []
        for index in range(step * self._recipe.batch, (step + 1) * self._recipe.batch):
            epoch, place = divmod(index, len(self._pieces))
            if epoch != self._epoch:
                self._epoch, self._pieces = epoch, self._deal(epoch)
            pieces.append(self._pieces[place])
        return pieces

    def _deal(self, epoch: int) -> list[Piece]:
        random = np.random.default_rng([self._recipe.seed, epoch])
        pieces = []
        for example in self._examples:
            for span in _parts(anchor_positions(example), max(_SPAN, self._recipe.anchors)):
                parts = _parts(random.permutation(span), self._recipe.anchors)
                pieces += [Piece(example.number, np.sort(part)) for part in parts]
        return [pieces[index] for index in random.permutation(len(pieces))]


def _parts(positions: Ints, longest: int) -> list[Ints]:
    return np.array_split(positions, -(-len(positions) // longest))

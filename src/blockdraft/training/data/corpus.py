"""The target's answers on disk, in shards that are written once and then mapped."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blockdraft.arrays import Array, Ints
from blockdraft.formats.safetensors import Tensors, save_tensors

NO_FEATURES: Array = np.empty(0)


class Example(NamedTuple):
    """One prompt with its answer."""

    number: int  # The prompt's place in the run's order.
    prompt_length: int
    tokens: Ints
    # bfloat16, for every token but the last: the drafter's taps, then the target's final state.
    features: Array

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length


class Corpus:
    """A shard holds features for its first so many examples. `compute` gives the others'."""

    def __init__(self, folder: Path, compute: Callable[[Ints], Array] | None = None) -> None:
        self._folder, self._compute = folder, compute
        self._shards: set[Path] = set()
        self._examples: dict[int, Example] = {}  # Without features, which stay on disk.
        self._cached: dict[int, tuple[Tensors, slice]] = {}
        self.refresh()

    def __len__(self) -> int:
        return len(self._examples)

    def __contains__(self, number: int) -> bool:
        return number in self._examples

    @property
    def outlines(self) -> list[Example]:
        """Every example in the run's order, without features."""
        return [self._examples[number] for number in sorted(self._examples)]

    @property
    def answer_tokens(self) -> int:
        return sum(example.answer_length for example in self._examples.values())

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self._shards)

    def refresh(self) -> None:
        """Take in the shards that other processes have written."""
        for path in set(self._folder.glob("*.safetensors")) - self._shards:
            self._index(path)

    def load(self, number: int) -> Example:
        example = self._examples[number]
        if number in self._cached:
            shard, rows = self._cached[number]
            return example._replace(features=np.array(shard["features"][rows]))
        assert self._compute
        return example._replace(features=self._compute(example.tokens))

    def add(self, examples: Sequence[Example]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{examples[0].number:08}.safetensors"
        examples = sorted(examples, key=lambda example: example.features is NO_FEATURES)
        tensors = {
            "examples": np.array([(x.number, x.prompt_length, len(x.tokens)) for x in examples]),
            "tokens": np.concatenate([example.tokens for example in examples]),
        }
        if features := [x.features for x in examples if x.features is not NO_FEATURES]:
            tensors["features"] = np.concatenate(features)
        save_tensors(path, tensors)
        self._index(path)

    def _index(self, path: Path) -> None:
        self._shards.add(path)
        shard = Tensors(path)
        tokens, start = np.array(shard["tokens"]), 0
        for place, (number, prompt_length, length) in enumerate(shard["examples"].tolist()):
            own = tokens[start : start + length]
            self._examples[number] = Example(number, prompt_length, own, NO_FEATURES)
            rows = slice(start - place, start - place + length - 1)
            if rows.stop <= shard.shapes.get("features", (0,))[0]:
                self._cached[number] = shard, rows
            start += length

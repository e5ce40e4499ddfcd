"""The target's answers on disk, in shards that are written once and then mapped.

Features are stored as 8-bit floats with a scale for each row, and the rows of a prefix that
examples share are stored once. Shards of run format 1 hold every row, in bfloat16.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from blockdraft.arrays import Array, Ints
from blockdraft.backends.pytorch.tensors import to_numpy, to_torch
from blockdraft.drafters.config import DrafterConfig
from blockdraft.formats.safetensors import Tensors, save_tensors
from blockdraft.models.identity import Identity

NO_FEATURES: Array = np.empty(0)
_FLOAT8 = torch.float8_e4m3fn  # Channels differ a thousandfold in size, too much for integers.
# By code. Looking them up takes a fifth of the time of PyTorch's conversion.
_FLOAT8_VALUES = to_numpy(torch.arange(256, dtype=torch.uint8).view(_FLOAT8).bfloat16())


def stored_taps(config: DrafterConfig, target: Identity) -> tuple[int, ...]:
    """The drafter's, ending with the target's final state, from which labels come."""
    return (
        config.taps if config.taps[-1] == target.layers - 1 else (*config.taps, target.layers - 1)
    )


class Example(NamedTuple):
    """One prompt with its answer."""

    number: int  # The prompt's place in the run's order.
    prompt_length: int
    tokens: Ints
    # bfloat16, for every token but the last: the outputs of the `stored_taps`.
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
        self._cached: dict[int, tuple[Tensors, Ints]] = {}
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
        if number not in self._cached:
            assert self._compute
            return example._replace(features=_expanded(*_compressed(self._compute(example.tokens))))
        shard, rows = self._cached[number]
        features = shard["features"][rows]
        if "scales" in shard:
            features = _expanded(features, shard["scales"][rows])
        return example._replace(features=features)

    def add(self, examples: Sequence[Example]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self._folder / f"{examples[0].number:08}.safetensors"
        examples = sorted(examples, key=lambda example: example.features is NO_FEATURES)
        tensors = {
            "examples": np.array([(x.number, x.prompt_length, len(x.tokens)) for x in examples]),
            "tokens": np.concatenate([example.tokens for example in examples]),
        }
        if cached := [x for x in examples if x.features is not NO_FEATURES]:
            tensors["rows"], firsts = _distinct_rows(cached)
            features = np.concatenate([x.features for x in cached])[firsts]
            tensors["features"], tensors["scales"] = _compressed(features)
        save_tensors(path, tensors)
        self._index(path)

    def _index(self, path: Path) -> None:
        self._shards.add(path)
        shard = Tensors(path)
        tokens, start = np.array(shard["tokens"]), 0
        stored = len(shard["features"]) if "features" in shard else 0
        rows = np.array(shard["rows"]) if "rows" in shard else np.arange(stored)
        for place, (number, prompt_length, length) in enumerate(shard["examples"].tolist()):
            own = tokens[start : start + length]
            self._examples[number] = Example(number, prompt_length, own, NO_FEATURES)
            if len(own_rows := rows[start - place :][: length - 1]):
                self._cached[number] = shard, own_rows
            start += length


def _distinct_rows(examples: Sequence[Example]) -> tuple[Ints, Ints]:
    """For each row of features, the number of its prefix; and where each number first occurs."""
    numbers: dict[tuple[int, int], int] = {}
    rows = []
    for example in examples:
        row = -1
        for token in example.tokens[:-1].tolist():
            rows.append(row := numbers.setdefault((row, token), len(numbers)))
    return np.array(rows), np.unique(rows, return_index=True)[1]


def _compressed(features: Array) -> tuple[Array, Array]:
    x = to_torch(features)
    largest = x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-20)
    scales = (largest / torch.finfo(_FLOAT8).max).log2().ceil().exp2().to(x.dtype)
    return to_numpy((x / scales).to(_FLOAT8).view(torch.int8)), to_numpy(scales)


def _expanded(codes: Array, scales: Array) -> Array:
    return to_numpy(to_torch(_FLOAT8_VALUES.take(codes.view(np.uint8))).mul_(to_torch(scales)))

"""Where a model's settings and weights come from. Each source gives them as transformers would."""

from typing import NamedTuple

from blockdraft.formats.weights import Checkpoint
from blockdraft.models.spec import ModelSpec


class Contents(NamedTuple):
    spec: ModelSpec
    weights: Checkpoint  # Under the spec's names, and checked against it.
    eos_tokens: frozenset[int]  # Beside those that its tokenizer knows.
    suppressed_tokens: frozenset[int]
    names: tuple[str, ...]  # What the checkpoint says that the model is called.

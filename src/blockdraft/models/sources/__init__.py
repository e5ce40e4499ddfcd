"""Where a model's settings and weights come from. Each source gives them as transformers would."""

from typing import NamedTuple

from blockdraft.formats.fields import Fields
from blockdraft.formats.weights import Checkpoint
from blockdraft.models.spec import ModelSpec


class Contents(NamedTuple):
    spec: ModelSpec
    weights: Checkpoint  # Under the spec's names, and checked against it.
    config: Fields
    names: tuple[str, ...]  # What the checkpoint says that the model is called.

"""What a file in `families/` declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from blockdraft.formats.fields import Fields
from blockdraft.models.spec import ModelSpec


@dataclass(frozen=True)
class Gguf:
    """How llama.cpp's converter writes a family."""

    architecture: str
    interleaved: bool = False  # Whether it reorders each head's query and key rows.
    # More of the config, given the file's own settings without the architecture's name.
    config: Callable[[Fields], Mapping[str, Any]] = lambda settings: {}


@dataclass(frozen=True)
class Family:
    model_type: str
    describe: Callable[[Fields], ModelSpec]
    # transformers' values for what a config.json may leave out, where they are not Llama's.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    gguf: Gguf | None = None  # None if its files go by another family's name.

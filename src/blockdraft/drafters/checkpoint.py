"""A drafter's folder: the DFlash authors' layout, plus a side file that other engines ignore."""

import copy
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from blockdraft.arrays import Array, Ints
from blockdraft.drafters import speculators
from blockdraft.drafters.config import DrafterConfig
from blockdraft.drafters.eight_bit import DrafterTensors
from blockdraft.errors import BlockdraftError
from blockdraft.files import write_json
from blockdraft.formats.fields import Fields
from blockdraft.formats.hub import locate
from blockdraft.formats.safetensors import WEIGHTS, save_tensors
from blockdraft.models.identity import Identity

logger = logging.getLogger(__name__)

SIDE_FILE = "blockdraft.json"
FORMAT_VERSION = 1
OWN_EMBEDDING, OWN_HEAD = "embed_tokens.weight", "lm_head.weight"
_VOCABULARY_PADDING = 1024  # Embedding tables are often padded past the tokenizer's last id.
# DSpark's estimates of acceptance. The tree's own calibration takes their place.
CONFIDENCE = ("confidence_head.proj.weight", "confidence_head.proj.bias")


class DrafterCheckpoint:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.folder = locate(name)
        self.fields = Fields.read(self.folder / "config.json")
        self._counts_from_embedding = speculators.is_speculators(self.fields)
        if self._counts_from_embedding:
            self.fields = speculators.to_authors(self.fields)
        self.config = DrafterConfig.read(self.fields)
        self.tensors = DrafterTensors(self.folder)
        self.head_tokens = self._check_tensors()

        path = self.folder / SIDE_FILE
        self.side = side = Fields.read(path) if path.exists() else Fields({}, path)
        if side.integer("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise BlockdraftError(f"{name} was written by a newer blockdraft; upgrade to use it")
        self.ranking = side.integers("draft_vocabulary", ())  # The most frequent token first.
        if "draft_vocabulary" in side and not (
            self.ranking and max(self.ranking) < self.config.decoder.vocab_size
        ):
            raise side.error("draft_vocabulary", "a list of the target's token ids")

    def edited(self, config: Mapping[str, Any]) -> "DrafterCheckpoint":
        """The same weights under another config.json, in the authors' layout."""
        other = copy.copy(self)
        other.fields = Fields(config, self.fields.source)
        other.config = DrafterConfig.read(other.fields)
        return other

    def _check_tensors(self) -> Ints | None:
        """Returns the tokens of the drafter's own head, if it has one."""
        tensors, decoder, shapes = self.tensors, self.config.decoder, self.config.shapes()
        tokens = np.arange(decoder.vocab_size) if OWN_HEAD in tensors else None
        if tokens is not None and "d2t" in tensors:  # It holds offsets from each row's number.
            offsets = tensors["d2t"].ravel().astype(np.int64)
            tokens = np.arange(len(offsets)) + offsets
            if not len(tokens) or tokens.min() < 0 or tokens.max() >= decoder.vocab_size:
                raise BlockdraftError(f"d2t in {self.name} leaves the vocabulary; convert it again")
        if tokens is not None:
            shapes[OWN_HEAD] = (len(tokens), decoder.hidden_size)
            if (selector := self.config.selector) and not selector.gated:
                shapes[selector.codebooks[1]] = (len(tokens), selector.rank)
        if OWN_EMBEDDING in tensors:
            shapes[OWN_EMBEDDING] = (decoder.vocab_size, decoder.hidden_size)
        tensors.check(shapes, redundant=CONFIDENCE + (() if tokens is None else ("d2t", "t2d")))
        return tokens

    def vocabulary(self, target: Identity, *, paper: bool) -> Ints:
        """The tokens that the drafter scores, in the order of its head's rows."""
        if self.head_tokens is not None:
            return self.head_tokens
        tokens = np.arange(self.config.decoder.vocab_size)
        if self.ranking and not paper:
            tokens = np.unique(self.ranking)
        return tokens[tokens < target.vocab_size]

    def made_for(self, target: Identity) -> bool:
        return bool(target.matches(self.side.section("target")))

    def check_shape(self, target: Identity) -> None:
        config, own = self.config, self.config.decoder
        # vLLM's libraries tap the last layer before the final norm, which no back end here does.
        layers = max(config.taps) + 1 + self._counts_from_embedding
        if layers <= target.layers:
            layers = config.target_layers or target.layers
        highest = max(config.mask_token, 0 if self.head_tokens is None else self.head_tokens.max())
        padded = abs(own.vocab_size - target.vocab_size) <= _VOCABULARY_PADDING
        padded = padded and highest < target.vocab_size
        for what, expected, found in [
            ("hidden size", config.target_hidden_size, target.hidden_size),
            ("vocabulary size", target.vocab_size if padded else own.vocab_size, target.vocab_size),
            ("layer count", layers, target.layers),
        ]:
            if expected != found:
                raise BlockdraftError(
                    f"the drafter {self.name} needs a model of {what} {expected}, but "
                    f"{target.name} has {found}; use that model's own drafter, or --drafter lookup"
                )

    def warn_of_differences(self, target: Identity, template_digest: str) -> None:
        recorded = self.side.section("target")
        if target.matches(recorded) is False:
            difference = f"other weights ({recorded.get('name')})"
        elif recorded.get("template", template_digest) != template_digest:
            difference = "another chat template"
        else:
            return
        logger.warning(
            "the drafter was trained with %s, so it may guess worse than the %s tokens a pass "
            "that it recorded; the output is unaffected, and `blockdraft train --init` adapts it",
            difference,
            self.side.section("validation").get("tau", "number of"),
        )


def save_drafter(
    folder: Path, config: dict[str, Any], tensors: Mapping[str, Array], side: dict[str, Any]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(folder / WEIGHTS, tensors)
    write_json(folder / SIDE_FILE, {"format_version": FORMAT_VERSION} | side)
    write_json(folder / "config.json", config)

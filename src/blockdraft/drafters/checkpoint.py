"""A drafter in any layout, shown in the DFlash authors', plus a side file that others ignore."""

import copy
import logging
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from blockdraft.arrays import Array, Ints, to_float32
from blockdraft.drafters import llama_cpp, speculators
from blockdraft.drafters.config import CONFIDENCE, OWN_EMBEDDING, OWN_HEAD, DrafterConfig
from blockdraft.drafters.spellings import standardised
from blockdraft.drafters.tensors import FolderTensors
from blockdraft.errors import BlockdraftError, NoSuchGguf, Unsupported
from blockdraft.files import write_json
from blockdraft.formats.fields import Fields
from blockdraft.formats.gguf.choice import MODELS, drafters_in
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.formats.hub import locate
from blockdraft.formats.hub_cache import cached_gguf
from blockdraft.formats.safetensors import WEIGHTS, save_tensors
from blockdraft.models.identity import Identity, Tables

logger = logging.getLogger(__name__)

SIDE_FILE = "blockdraft.json"
FORMAT_VERSION = 1
_VOCABULARY_PADDING = 1024  # Embedding tables are often padded past the tokenizer's last id.
_LANGUAGE_MODEL = re.compile(r"(ForCausalLM|ForConditionalGeneration|LMHeadModel)\b")
_COMPARED_ROWS = 64
_QUANTISING_ERROR = 0.12  # Four bits move a row by less than this share of its length.


class Shortcuts(NamedTuple):
    """How a drafter may depart from its published form, to draft faster."""

    window: int = 3072  # For layers without one. The published drafters trained on this length.
    quantise: bool = True
    trim: bool = True  # Whether to score only the likelier tokens.


class DrafterCheckpoint:
    tensors: FolderTensors | llama_cpp.GgufTensors
    shortcuts = Shortcuts()

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.folder = locate(name, wanted=drafters_in(self.name))  # Or a GGUF file.
        self.is_gguf = self.folder.is_file()
        try:
            self._read_gguf() if self.is_gguf else self._read_folder()
        except Unsupported as error:  # PyTorch is no way out here.
            raise BlockdraftError(
                f"the drafter {name} has {error.feature}, which blockdraft does not implement; "
                "use another drafter, or --drafter lookup"
            ) from error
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

    def _read_folder(self) -> None:
        fields = Fields.read(self.folder / "config.json")
        self._counts_from_embedding = speculators.is_speculators(fields)
        if self._counts_from_embedding:
            fields = speculators.to_authors(fields)
        self.fields, conventions = standardised(fields)
        self.config = DrafterConfig.read(self.fields)
        self.tensors = FolderTensors(self.folder, conventions, self.config.decoder.head_dim)

    def _read_gguf(self) -> None:
        self._counts_from_embedding = True
        self.fields = llama_cpp.to_authors(file := GgufFile(self.folder))
        self.config = DrafterConfig.read(self.fields)
        self.tensors = llama_cpp.GgufTensors(file, self.config.decoder.layers)

    def edited(self, config: Mapping[str, Any]) -> "DrafterCheckpoint":
        """The same weights under another config.json, in the authors' layout."""
        other = copy.copy(self)
        other.fields = Fields(config, self.fields.source)
        other.config = DrafterConfig.read(other.fields)
        return other

    def as_in_paper(self) -> "DrafterCheckpoint":
        other = copy.copy(self)
        other.shortcuts = Shortcuts(window=0, quantise=False, trim=False)
        return other

    @property
    def windows(self) -> tuple[int, ...]:
        """For each layer, how far back it sees, or 0 for all the way."""
        return tuple(window or self.shortcuts.window for window in self.config.decoder.windows)

    @property
    def window(self) -> int | None:
        """How many of the latest features matter."""
        return max(self.windows) if all(self.windows) else None

    def _check_tensors(self) -> Ints | None:
        """Returns the tokens of the drafter's own head, if it has one."""
        tensors, decoder, shapes = self.tensors, self.config.decoder, self.config.shapes()
        tokens = np.arange(decoder.vocab_size) if OWN_HEAD in tensors else None
        if tokens is not None and "d2t" in tensors:  # It holds offsets from each row's number.
            if tensors.format_of("d2t") not in ("I64", "I32"):
                raise BlockdraftError(f"d2t in {self.name} is not token ids; convert it again")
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

    def vocabulary(self, target: Identity) -> Ints:
        """The tokens that the drafter scores, in the order of its head's rows."""
        if self.head_tokens is not None:
            return self.head_tokens
        tokens = np.arange(self.config.decoder.vocab_size)
        if self.ranking and self.shortcuts.trim:
            tokens = np.unique(self.ranking)
        return tokens[tokens < target.vocab_size]

    def copies_head_of(self, target: Tables) -> bool:
        """Whether its own head is only the target's again, as DeepSpec saves it."""
        tokens = self.head_tokens
        if tokens is None or not np.array_equal(tokens, np.arange(self.config.decoder.vocab_size)):
            return False
        some = tokens[:: max(1, len(tokens) // _COMPARED_ROWS)]
        own = self.tensors.weight(OWN_HEAD)[some].floats()
        difference = own - to_float32(target.head_rows(some))
        return bool(np.linalg.norm(difference) < _QUANTISING_ERROR * np.linalg.norm(own))

    def embedding_scales(self, target: Identity) -> tuple[float, ...]:
        """The config's, and the other way of reading it where engines disagree."""
        scale, own = self.config.embedding_scale, self.fields.section("dflash_config")
        stated = "input_embedding_scale" in self.fields.overlaid(own) or "trained_as" in self.side
        if target.embedding_scale == 1 or self.config.decoder.is_gemma:
            return (scale,)
        # llama.cpp's converter writes the target's where the config had none.
        if self.is_gguf and math.isclose(scale, target.embedding_scale, rel_tol=0.01):
            return scale, 1.0
        return (scale,) if stated else (scale, target.embedding_scale)

    def made_for(self, target: Identity) -> bool:
        return bool(target.matches(self.side.section("target")))

    def check_shape(self, target: Identity) -> None:
        config, own = self.config, self.config.decoder
        # vLLM and llama.cpp tap the last layer before the final norm, which no back end here does.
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
            "the drafter was trained with %s, so it may guess worse than the %s tokens per pass "
            "that it recorded; the output is unaffected, and `blockdraft train --init` adapts it",
            difference,
            self.side.section("validation").get("tau", "number of"),
        )


def is_language_model(name: str | os.PathLike[str], target: Identity) -> bool:
    """Whether `--drafter` names an ordinary model, which is then a draft model."""
    (repo, _, tag), wanted = os.fspath(name).partition(":"), drafters_in(os.fspath(name))
    # The hub need not be asked about a cached model, but the target's own may lie beside a drafter.
    is_cached = cached_gguf(repo, tag, MODELS) and not cached_gguf(repo, tag, wanted)
    if is_cached and repo != target.name.partition(":")[0]:
        return True
    try:
        path = locate(name, wanted=wanted)
    except NoSuchGguf:
        return True
    if path.is_file():
        return GgufFile(path).metadata.get("general.architecture") != llama_cpp.ARCHITECTURE
    config = Fields.read(path / "config.json")
    names = config.values.get("architectures")
    return "dflash_config" not in config and bool(_LANGUAGE_MODEL.search(str(names)))


def save_drafter(
    folder: Path, config: dict[str, Any], tensors: Mapping[str, Array], side: dict[str, Any]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(folder / WEIGHTS, tensors)
    write_json(folder / SIDE_FILE, {"format_version": FORMAT_VERSION} | side)
    write_json(folder / "config.json", config)

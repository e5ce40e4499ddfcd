"""A drafter's folder: the DFlash authors' layout, plus a side file that other engines ignore."""

import copy
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from blockdraft.arrays import Array, Ints
from blockdraft.drafters import speculators
from blockdraft.errors import BlockdraftError
from blockdraft.files import write_json
from blockdraft.formats.fields import Fields
from blockdraft.formats.hub import locate
from blockdraft.formats.safetensors import WEIGHTS, Shapes, Tensors, save_tensors
from blockdraft.models.decoder import DecoderConfig
from blockdraft.models.identity import Identity

logger = logging.getLogger(__name__)

SIDE_FILE = "blockdraft.json"
FORMAT_VERSION = 1
ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel"}
SELECTOR = "candidate_selector."
OWN_EMBEDDING, OWN_HEAD = "embed_tokens.weight", "lm_head.weight"
_MAX_BLOCK_SIZE = 64
_DEFAULT_WINDOW = 3072  # The length on which the published drafters were trained.
_VOCABULARY_PADDING = 1024  # Embedding tables are often padded past the tokenizer's last id.
# Other designs' additions, which change what a drafter computes.
_UNSUPPORTED = (
    *("attention_sink_bias", "attention_value_scale", "use_swa", "swa_window_size"),
    *("markov_rank", "enable_confidence_head", "sample_from_anchor"),
)


@dataclass(frozen=True)
class DFlash2Config:
    conv_taps: int
    conv_group: int
    rank: int
    top_k: int
    # If not 0, a network this wide derives the codebooks from the target's embeddings.
    generator_size: int


@dataclass(frozen=True)
class DrafterConfig:
    decoder: DecoderConfig
    taps: tuple[int, ...]
    target_layers: int | None  # The speculators layout does not say.
    block_size: int
    mask_token: int
    causal: tuple[bool, ...]  # Per layer.
    embedding_scale: float
    logit_scale: float
    soft_cap: float | None
    dflash2: DFlash2Config | None

    @classmethod
    def read(cls, config: Fields) -> "DrafterConfig":
        known = [[name] for name in ARCHITECTURES.values()]
        if config.values.get("architectures") not in known:
            raise config.error("architectures", f"{known[0]} or {known[1]} in a drafter")
        own = config.overlaid(config.section("dflash_config"))
        for key in _UNSUPPORTED:
            if own.values.get(key):
                raise own.error(key, "absent, since blockdraft does not implement it")

        decoder = DecoderConfig.read(config)
        target_layers = None
        if "num_target_layers" in config or "target_layer_ids" not in own:
            target_layers = config.integer("num_target_layers")
        taps = own.integers("target_layer_ids", _paper_taps(target_layers or 0, decoder.layers))
        if not taps:
            raise own.error("target_layer_ids", "a list of layers")
        block_size = own.integer("block_size", 16, minimum=2, maximum=_MAX_BLOCK_SIZE)
        mask_token = own.integer("mask_token_id", minimum=0)
        if mask_token >= decoder.vocab_size:
            raise own.error("mask_token_id", "within the vocabulary")
        capped = own.values.get("final_logit_softcapping")
        return cls(
            decoder=decoder,
            taps=taps,
            target_layers=target_layers,
            block_size=block_size,
            mask_token=mask_token,
            causal=tuple(config.flag("is_causal", window > 0) for window in decoder.windows),
            embedding_scale=own.number("input_embedding_scale", 1),
            logit_scale=own.number("output_multiplier", 1),
            soft_cap=own.number("final_logit_softcapping") if capped else None,
            dflash2=_read_dflash2(own) if config.values["architectures"] == known[1] else None,
        )

    def windows(self, *, paper: bool) -> tuple[int, ...]:
        """Per layer. Unless `paper`, a layer without a window gets one."""
        return tuple(window or (0 if paper else _DEFAULT_WINDOW) for window in self.decoder.windows)

    def interpretation(self) -> dict[str, Any]:
        """The settings that no tensor's shape pins down, so that a slip in them goes unnoticed."""
        return {
            "target_layer_ids": list(self.taps),
            "mask_token_id": self.mask_token,
            "input_embedding_scale": self.embedding_scale,
            "rope_theta": self.decoder.rotary.base,
            "is_causal": list(self.causal),
            "sliding_window": list(self.decoder.windows),
        }

    def shapes(self) -> Shapes:
        hidden, vocab_size = self.decoder.hidden_size, self.decoder.vocab_size
        shapes = self.decoder.shapes("")
        shapes |= {"fc.weight": (hidden, len(self.taps) * hidden), "hidden_norm.weight": (hidden,)}
        if not (extra := self.dflash2):
            return shapes
        deltas = 2 * extra.conv_taps * hidden // extra.conv_group
        for layer in range(self.decoder.layers):
            for conv in ("attention_conv", "mlp_conv"):
                shapes[f"layers.{layer}.{conv}.base_kernel"] = (2, extra.conv_taps, hidden)
                shapes[f"layers.{layer}.{conv}.kernel_projection.weight"] = (deltas, hidden)
        selector: Shapes = {"hidden_projection.weight": (extra.rank, hidden)}
        if size := extra.generator_size:
            selector |= {
                "center": (hidden,),
                "predecessor_up.weight": (size, hidden),
                "predecessor_down.weight": (extra.rank, size),
                "successor.weight": (hidden, extra.rank),
            }
        else:
            table = (vocab_size, extra.rank)
            selector |= {"predecessor_codebook": table, "successor_codebook": table}
        return shapes | {SELECTOR + name: shape for name, shape in selector.items()}


def _paper_taps(target_layers: int, layers: int) -> tuple[int, ...]:
    if layers == 1:
        return (target_layers // 2,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers))


def _read_dflash2(config: Fields) -> DFlash2Config:
    if config.integer("hidden_size") % config.integer("conv_group_size"):
        raise config.error("conv_group_size", "a divisor of hidden_size")
    return DFlash2Config(
        conv_taps=config.integer("conv_kernel_size"),
        conv_group=config.integer("conv_group_size"),
        rank=config.integer("selector_rank"),
        top_k=config.integer("selector_top_k"),
        generator_size=config.integer("selector_generator_size", 0, minimum=0),
    )


class DrafterCheckpoint:
    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.folder = locate(name)
        self.fields = Fields.read(self.folder / "config.json")
        self._counts_from_embedding = speculators.is_speculators(self.fields)
        if self._counts_from_embedding:
            self.fields = speculators.to_authors(self.fields)
        self.config = DrafterConfig.read(self.fields)
        self.tensors = Tensors(self.folder)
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
        if OWN_EMBEDDING in tensors:
            shapes[OWN_EMBEDDING] = (decoder.vocab_size, decoder.hidden_size)
        tensors.check(shapes, redundant=("d2t", "t2d") if tokens is not None else ())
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
        return bool(self.side.section("target").get("fingerprint") == target.fingerprint)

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
            ("hidden size", own.hidden_size, target.hidden_size),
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
        if recorded and not self.made_for(target):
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

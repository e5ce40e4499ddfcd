"""A drafter's config.json: which design it has, and which tensors that takes."""

from dataclasses import dataclass
from typing import Any

from blockdraft.drafters.decoder import DecoderConfig
from blockdraft.drafters.design import ConvolutionConfig, Design, SelectorConfig
from blockdraft.drafters.designs import BY_ARCHITECTURE
from blockdraft.formats.fields import Fields
from blockdraft.formats.weights import Shapes

OWN_EMBEDDING, OWN_HEAD = "embed_tokens.weight", "lm_head.weight"
# DSpark's estimates of acceptance. The tree's own calibration takes their place.
CONFIDENCE = ("confidence_head.proj.weight", "confidence_head.proj.bias")
_MAX_BLOCK_SIZE = 64


@dataclass(frozen=True)
class DrafterConfig:
    design: Design
    decoder: DecoderConfig
    taps: tuple[int, ...]
    target_layers: int | None  # The speculators layout does not say.
    target_hidden_size: int  # The drafter's own may be less, if its design narrows.
    block_size: int  # Rows, the anchor's included.
    from_anchor: bool  # Whether each row guesses the token after it, so that the anchor's does too.
    mask_token: int
    causal: tuple[bool, ...]  # Per layer.
    embedding_scale: float
    logit_scale: float
    soft_cap: float | None
    convolution: ConvolutionConfig | None
    selector: SelectorConfig | None
    relay_size: int  # The width of the relay's MLP, or 0 in the other designs.

    @classmethod
    def read(cls, config: Fields) -> "DrafterConfig":
        if config.values.get("architectures") not in [[name] for name in BY_ARCHITECTURE]:
            raise config.error("architectures", f"one of {', '.join(BY_ARCHITECTURE)} in a drafter")
        design = BY_ARCHITECTURE[config.values["architectures"][0]]
        own = config.overlaid(config.section("dflash_config"))
        decoder = DecoderConfig.of(config)
        target_layers = None
        if "num_target_layers" in own or "target_layer_ids" not in own:
            target_layers = own.integer("num_target_layers")
        taps = own.integers("target_layer_ids", _paper_taps(target_layers or 0, decoder.layers))
        if not taps:
            raise own.error("target_layer_ids", "a list of layers")
        mask_token = own.integer("mask_token_id", minimum=0)
        if mask_token >= decoder.vocab_size:
            raise own.error("mask_token_id", "within the vocabulary")
        additions, capped = design.read(own), own.values.get("final_logit_softcapping")
        is_markov = additions.selector and not additions.selector.gated
        if own.integer("markov_rank", 0, minimum=0) and not is_markov:
            raise own.error("markov_rank", "absent in a design without a Markov head")
        from_anchor = not design.has_mask or own.flag("sample_from_anchor", design.from_anchor)
        usual_scale = decoder.hidden_size**0.5 if decoder.is_gemma else 1
        return cls(
            design=design,
            decoder=decoder,
            taps=taps,
            target_layers=target_layers,
            target_hidden_size=own.integer(f"{'target_' * design.narrows}hidden_size"),
            block_size=own.integer(
                "block_size", 16, minimum=2 - from_anchor, maximum=_MAX_BLOCK_SIZE
            ),
            from_anchor=from_anchor,
            mask_token=mask_token,
            causal=tuple(config.flag("is_causal", window > 0) for window in decoder.windows),
            embedding_scale=own.number("input_embedding_scale", usual_scale),
            logit_scale=own.number("output_multiplier", 1),
            soft_cap=own.number("final_logit_softcapping") if capped else None,
            **additions._asdict(),
        )

    @property
    def arch(self) -> str:
        return self.design.name

    @property
    def guesses(self) -> int:
        """The positions after the anchor that one block covers."""
        return self.block_size - 1 + self.from_anchor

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
        hidden, wide = self.decoder.hidden_size, self.target_hidden_size
        shapes = self.decoder.shapes()
        shapes |= {"fc.weight": (hidden, len(self.taps) * wide), "hidden_norm.weight": (hidden,)}
        if self.convolution:
            shapes |= self.convolution.shapes(hidden, self.decoder.layers)
        if self.selector:
            shapes |= self.selector.shapes(hidden, self.decoder.vocab_size)
        return shapes | self.design.own_shapes(self)


def _paper_taps(target_layers: int, layers: int) -> tuple[int, ...]:
    if layers == 1:
        return (target_layers // 2,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers))

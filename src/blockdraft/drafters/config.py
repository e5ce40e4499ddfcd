"""A drafter's config.json: which design it has, and which tensors that takes."""

from dataclasses import dataclass
from typing import Any

from blockdraft.drafters.decoder import DecoderConfig
from blockdraft.formats.fields import Fields
from blockdraft.formats.weights import Shapes

ARCHITECTURES = {
    "dflash": "DFlashDraftModel",
    "dflash2": "DFlash2DraftModel",
    "dspark": "Qwen3DSparkModel",
    "relay": "RelayDraftModel",
}
_DESIGNS = {name: arch for arch, name in ARCHITECTURES.items()}
_DESIGNS |= dict.fromkeys(
    ("DSparkDraftModel", "Lfm2DSparkDraftModel", "Gemma4DSparkModel"), "dspark"
)
OWN_EMBEDDING, OWN_HEAD = "embed_tokens.weight", "lm_head.weight"
# DSpark's estimates of acceptance. The tree's own calibration takes their place.
CONFIDENCE = ("confidence_head.proj.weight", "confidence_head.proj.bias")
_MAX_BLOCK_SIZE = 64
_DEFAULT_WINDOW = 3072  # The length on which the published drafters were trained.
_MARKOV_TOP_K = 256  # DSpark rescores every token, which is dear in float32.


@dataclass(frozen=True)
class ConvolutionConfig:
    """DFlash 2's convolutions along the block."""

    taps: int
    group: int


@dataclass(frozen=True)
class SelectorConfig:
    """A term in the logits: the previous token's row of one codebook times the guess's of another.

    DFlash 2's selector gates that product by the slot's state. DSpark's Markov head does not.
    """

    gated: bool
    rank: int
    top_k: int
    # If not 0, a network this wide derives the codebooks from the target's embeddings.
    generator_size: int

    @property
    def module(self) -> str:
        return "candidate_selector" if self.gated else "markov_head"

    @property
    def codebooks(self) -> tuple[str, str]:
        """The names of the previous token's and of the guess's."""
        if self.gated:
            return f"{self.module}.predecessor_codebook", f"{self.module}.successor_codebook"
        return f"{self.module}.markov_w1.weight", f"{self.module}.markov_w2.weight"

    def shapes(self, hidden: int, vocab_size: int) -> Shapes:
        own: Shapes = {"hidden_projection.weight": (self.rank, hidden)} if self.gated else {}
        if size := self.generator_size:
            own |= {
                "center": (hidden,),
                "predecessor_up.weight": (size, hidden),
                "predecessor_down.weight": (self.rank, size),
                "successor.weight": (hidden, self.rank),
            }
        tables = {} if size else dict.fromkeys(self.codebooks, (vocab_size, self.rank))
        return {f"{self.module}.{name}": shape for name, shape in own.items()} | tables


@dataclass(frozen=True)
class DrafterConfig:
    arch: str
    decoder: DecoderConfig
    taps: tuple[int, ...]
    target_layers: int | None  # The speculators layout does not say.
    target_hidden_size: int  # Only a relay drafter's own may differ.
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
        if config.values.get("architectures") not in [[name] for name in _DESIGNS]:
            raise config.error("architectures", f"one of {', '.join(_DESIGNS)} in a drafter")
        arch = _DESIGNS[config.values["architectures"][0]]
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
        is_relay, capped = arch == "relay", own.values.get("final_logit_softcapping")
        from_anchor = is_relay or own.flag("sample_from_anchor", arch == "dspark")
        usual_scale = decoder.hidden_size**0.5 if decoder.is_gemma else 1
        return cls(
            arch=arch,
            decoder=decoder,
            taps=taps,
            target_layers=target_layers,
            target_hidden_size=own.integer("target_hidden_size" if is_relay else "hidden_size"),
            block_size=own.integer(
                "block_size", 16, minimum=2 - from_anchor, maximum=_MAX_BLOCK_SIZE
            ),
            from_anchor=from_anchor,
            mask_token=mask_token,
            causal=tuple(config.flag("is_causal", window > 0) for window in decoder.windows),
            embedding_scale=own.number("input_embedding_scale", usual_scale),
            logit_scale=own.number("output_multiplier", 1),
            soft_cap=own.number("final_logit_softcapping") if capped else None,
            convolution=_read_convolution(own) if arch == "dflash2" else None,
            selector=_read_selector(own, arch),
            relay_size=own.integer("relay_size") if is_relay else 0,
        )

    @property
    def guesses(self) -> int:
        """The positions after the anchor that one block covers."""
        return self.block_size - 1 + self.from_anchor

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
        hidden, wide = self.decoder.hidden_size, self.target_hidden_size
        shapes = self.decoder.shapes()
        shapes |= {"fc.weight": (hidden, len(self.taps) * wide), "hidden_norm.weight": (hidden,)}
        if convolution := self.convolution:
            deltas = 2 * convolution.taps * hidden // convolution.group
            for layer in range(self.decoder.layers):
                for conv in ("attention_conv", "mlp_conv"):
                    shapes[f"layers.{layer}.{conv}.base_kernel"] = (2, convolution.taps, hidden)
                    shapes[f"layers.{layer}.{conv}.kernel_projection.weight"] = (deltas, hidden)
        if self.selector:
            shapes |= self.selector.shapes(hidden, self.decoder.vocab_size)
        if size := self.relay_size:
            shapes |= {
                "relay.center": (wide,),
                "relay.embed_proj.weight": (hidden, wide),
                "relay.slots": (self.block_size * hidden,),
                "relay.gate_proj.weight": (size, 3 * hidden),
                "relay.up_proj.weight": (size, 3 * hidden),
                "relay.down_proj.weight": (hidden, size),
                "relay.head_proj": (wide, hidden),
            }
        return shapes


def _paper_taps(target_layers: int, layers: int) -> tuple[int, ...]:
    if layers == 1:
        return (target_layers // 2,)
    return tuple(round(1 + i * (target_layers - 4) / (layers - 1)) for i in range(layers))


def _read_convolution(config: Fields) -> ConvolutionConfig:
    if config.integer("hidden_size") % config.integer("conv_group_size"):
        raise config.error("conv_group_size", "a divisor of hidden_size")
    return ConvolutionConfig(config.integer("conv_kernel_size"), config.integer("conv_group_size"))


def _read_selector(config: Fields, arch: str) -> SelectorConfig | None:
    generator_size = config.integer("selector_generator_size", 0, minimum=0)
    rank = config.integer("markov_rank", 0, minimum=0)
    if rank and arch != "dspark":
        raise config.error("markov_rank", "absent in any drafter but DSpark's")
    if rank:
        config.choice("markov_head_type", ("vanilla",), "vanilla")
        top_k = config.integer("selector_top_k", _MARKOV_TOP_K)
        return SelectorConfig(False, rank, top_k, generator_size)
    if arch == "dflash2":
        rank, top_k = config.integer("selector_rank"), config.integer("selector_top_k")
        return SelectorConfig(True, rank, top_k, generator_size)
    return None

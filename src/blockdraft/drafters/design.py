"""What a drafter design declares, in one file of `designs/`. The defaults are DFlash's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from blockdraft.arrays import Array
from blockdraft.formats.fields import Fields
from blockdraft.formats.weights import Shapes

if TYPE_CHECKING:
    from blockdraft.drafters.config import DrafterConfig


@dataclass(frozen=True)
class ConvolutionConfig:
    """Convolutions along the block, before and after each branch of a layer."""

    taps: int
    group: int

    def shapes(self, hidden: int, layers: int) -> Shapes:
        shapes: Shapes = {}
        deltas = 2 * self.taps * hidden // self.group
        for layer in range(layers):
            for conv in ("attention_conv", "mlp_conv"):
                shapes[f"layers.{layer}.{conv}.base_kernel"] = (2, self.taps, hidden)
                shapes[f"layers.{layer}.{conv}.kernel_projection.weight"] = (deltas, hidden)
        return shapes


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


class Additions(NamedTuple):
    """The parts that a drafter has beyond DFlash's. The back ends work from these."""

    convolution: ConvolutionConfig | None = None
    selector: SelectorConfig | None = None
    relay_size: int = 0  # The width of a relay's MLP.


class Sizes(NamedTuple):
    """Those of a new drafter that is about to be trained."""

    width: int
    target_width: int
    selector_rank: int
    selector_top_k: int

    def selector_settings(self) -> dict[str, int]:
        generator_size = 2 * self.selector_rank
        return {"selector_top_k": self.selector_top_k, "selector_generator_size": generator_size}


class Design:
    name: str
    architectures: tuple[str, ...]  # As config.json may name it. The first is the one to write.
    from_anchor = False  # Whether the anchor's own row guesses, if the config does not say.
    has_mask = True  # Whether a block starts as embeddings of the anchor and of a mask token.
    is_causal = False  # Within a block, for a new drafter.
    narrows = False  # Whether it may be narrower than its target.
    taps_final_state = False
    is_portable = True  # Whether other engines run it.

    def read(self, config: Fields) -> Additions:
        return Additions()

    def own_shapes(self, config: "DrafterConfig") -> Shapes:
        """The tensors that no other design has."""
        return {}

    def stored(self, tensors: Mapping[str, Array]) -> Mapping[str, Array]:
        """The tensors as its file holds them."""
        return tensors

    def new_settings(self, sizes: Sizes) -> dict[str, Any]:
        """What `read` needs in a new drafter's config.json."""
        return {}

    def new_head_dim(self, target_head_dim: int) -> int:
        return target_head_dim

    def new_taps(self, count: int, layers: int) -> list[int]:
        """Engines disagree on whether the last layer's output is normed, so taps stop before it."""
        last = max(0, layers - 2)
        first = min(1, last) if count > 1 else last
        spacing = (last - first) / max(1, count - 1)
        return sorted({round(first + i * spacing) for i in range(count)})

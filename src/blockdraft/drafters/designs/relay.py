"""The relay hands each guess on to the next slot through a small MLP. `../relay.py` runs it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from blockdraft.arrays import Array
from blockdraft.drafters.design import Additions, Design, Sizes
from blockdraft.drafters.eight_bit import in_eight_bits
from blockdraft.formats.fields import Fields
from blockdraft.formats.weights import Shapes

if TYPE_CHECKING:
    from blockdraft.drafters.config import DrafterConfig

_HEAD_DIM = 64


class Relay(Design):
    name = "relay"
    architectures = ("RelayDraftModel",)
    from_anchor = is_causal = narrows = taps_final_state = True
    has_mask = is_portable = False

    def read(self, config: Fields) -> Additions:
        return Additions(relay_size=config.integer("relay_size"))

    def own_shapes(self, config: "DrafterConfig") -> Shapes:
        hidden, wide = config.decoder.hidden_size, config.target_hidden_size
        return {
            "relay.center": (wide,),
            "relay.embed_proj.weight": (hidden, wide),
            "relay.slots": (config.block_size * hidden,),
            "relay.gate_proj.weight": (config.relay_size, 3 * hidden),
            "relay.up_proj.weight": (config.relay_size, 3 * hidden),
            "relay.down_proj.weight": (hidden, config.relay_size),
            "relay.head_proj": (wide, hidden),
        }

    def stored(self, tensors: Mapping[str, Array]) -> Mapping[str, Array]:
        """No other engine reads it, so it takes the precision that it runs in."""
        return in_eight_bits(tensors)

    def new_settings(self, sizes: Sizes) -> dict[str, Any]:
        return {"target_hidden_size": sizes.target_width, "relay_size": 2 * sizes.width // 3}

    def new_head_dim(self, target_head_dim: int) -> int:
        return min(target_head_dim, _HEAD_DIM)

    def new_taps(self, count: int, layers: int) -> list[int]:
        """The last is the final state, which training stores in any case."""
        return sorted({max(0, round((i + 1) * layers / count) - 1) for i in range(count)})

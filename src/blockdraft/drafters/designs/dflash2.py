"""DFlash 2 adds convolutions along the block, and a selector that the slot's state gates."""

import math
from typing import Any

from blockdraft.drafters.design import Additions, ConvolutionConfig, Design, SelectorConfig, Sizes
from blockdraft.formats.fields import Fields

_CONV_GROUP = 16


class DFlash2(Design):
    name = "dflash2"
    architectures = ("DFlash2DraftModel",)

    def read(self, config: Fields) -> Additions:
        if config.integer("hidden_size") % (group := config.integer("conv_group_size")):
            raise config.error("conv_group_size", "a divisor of hidden_size")
        rank, top_k = config.integer("selector_rank"), config.integer("selector_top_k")
        generator_size = config.integer("selector_generator_size", 0, minimum=0)
        return Additions(
            ConvolutionConfig(config.integer("conv_kernel_size"), group),
            SelectorConfig(True, rank, top_k, generator_size),
        )

    def new_settings(self, sizes: Sizes) -> dict[str, Any]:
        return {
            "conv_kernel_size": 2,
            "conv_group_size": math.gcd(_CONV_GROUP, sizes.width),
            "selector_rank": sizes.selector_rank,
        } | sizes.selector_settings()

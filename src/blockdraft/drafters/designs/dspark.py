"""DSpark adds a Markov head, and lets the anchor's own row guess."""

from typing import Any

from blockdraft.drafters.design import Additions, Design, SelectorConfig, Sizes
from blockdraft.formats.fields import Fields

_TOP_K = 256  # Its authors rescore every token, which is dear in float32.


class DSpark(Design):
    name = "dspark"
    architectures = (
        "Qwen3DSparkModel",
        "DSparkDraftModel",
        "Lfm2DSparkDraftModel",
        "Gemma4DSparkModel",
    )
    from_anchor = True

    def read(self, config: Fields) -> Additions:
        if not (rank := config.integer("markov_rank", 0, minimum=0)):
            return Additions()
        config.choice("markov_head_type", ("vanilla",), "vanilla")
        top_k = config.integer("selector_top_k", _TOP_K)
        generator_size = config.integer("selector_generator_size", 0, minimum=0)
        return Additions(selector=SelectorConfig(False, rank, top_k, generator_size))

    def new_settings(self, sizes: Sizes) -> dict[str, Any]:
        own = {"markov_rank": sizes.selector_rank, "sample_from_anchor": True}
        return own | sizes.selector_settings()

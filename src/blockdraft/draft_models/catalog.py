"""Which draft model `--drafter auto` gives a target. docs/models.md has the measurements."""

from typing import NamedTuple

from blockdraft.models.spec import Experts, ModelSpec, Projection, parts_in


class DraftModel(NamedTuple):
    repo: str
    smallest_target: float  # In weights that one token passes through.
    memory: int  # Bytes.
    download: int
    tau: float  # With lookup and five rows a pass, on a larger model's recorded chat.

    @property
    def title(self) -> str:
        return self.repo.partition("/")[2]


_LARGEST_FIRST = (
    DraftModel("HuggingFaceTB/SmolLM2-360M-Instruct", 20e9, 400_000_000, 727_000_000, 2.6),
    DraftModel("HuggingFaceTB/SmolLM2-135M-Instruct", 1e9, 200_000_000, 272_000_000, 2.4),
)


def draft_model_for(target: ModelSpec) -> DraftModel | None:
    weights = _active_weights(target)
    return next((model for model in _LARGEST_FIRST if weights >= model.smallest_target), None)


def _active_weights(spec: ModelSpec) -> int:
    total = spec.head.outputs * spec.head.inputs
    for layer in spec.layers:
        chosen = body.chosen if isinstance(body := layer.feed_forward.body, Experts) else 1
        matrices = (part for part in parts_in(layer) if isinstance(part, Projection))
        total += sum(x.outputs * x.inputs * (chosen if x.experts else 1) for x in matrices)
    return total

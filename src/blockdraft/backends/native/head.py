"""The target's head. A greedy token needs only the largest logit, which is cheaper to find."""

from collections.abc import Sequence
from typing import Any

from blockdraft._kernels import Screen
from blockdraft.arrays import Floats
from blockdraft.backends.native.activations import buffer
from blockdraft.backends.native.packing import Packer
from blockdraft.backends.native.runtime import Runtime
from blockdraft.engine.protocols import Segment
from blockdraft.models.spec import ModelSpec


class Head:
    """With a `coarse` packer, greedy passes read an int8 copy, and compute exactly only the logits
    that could be the largest (csrc/sampling/screen.h). They choose as the whole head would."""

    def __init__(
        self,
        runtime: Runtime,
        spec: ModelSpec,
        exact: Packer,
        coarse: Packer | None,
        states: Floats,
    ) -> None:
        self.matrix = exact.matrix(spec.head, spec.norm)
        self.logits = logits = buffer(spec.vocab_size)
        self._states = states
        self._whole = runtime.program()
        self._whole.linear(
            states, [self.matrix], logits, scale=spec.logit_scale, cap=spec.logit_cap
        )

        self._coarse, self._screen = runtime.program(), None
        if coarse:
            self._coarse.linear(states, [estimator := coarse.matrix(spec.head)], logits)
            self._screen = Screen(self.matrix, estimator)

    def screens(self, segments: Sequence[Segment[Any]]) -> bool:
        return self._screen is not None and all(
            sampling and sampling.greedy for _, _, num_logits, sampling in segments if num_logits
        )

    def run(self, rows: int, *, screened: bool) -> None:
        """Fill `logits`, only with estimates if `screened`."""
        (self._coarse if screened else self._whole).run(rows, [])

    def choose(self, first: int, row: int) -> int:
        """The greedy token for row `first + row` of a screened run."""
        assert self._screen
        return self._screen.argmax(self._states[first + row], self.logits[first + row])

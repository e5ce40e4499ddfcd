"""The target's head. A greedy token needs only the largest logit, which is cheaper to find."""

import math
from collections.abc import Sequence
from typing import Any

from blockdraft.arrays import Floats
from blockdraft.backends.memory import available_memory
from blockdraft.backends.native.decoder import buffer
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.weights import Weights
from blockdraft.engine.protocols import Segment

_SCREENED_SHARE = 0.1  # Of the model. A smaller head is not worth the memory of a second copy.
_ROOM = 2  # Times the model's size. With less free memory, the caches need it more.


class Head:
    """Greedy passes read an int8 copy, and compute exactly only the logits that could be the
    largest (csrc/sampling/screen.h). They choose the same tokens as the whole head would."""

    def __init__(self, runtime: Runtime, weights: Weights, module: str, states: Floats) -> None:
        """Make it before the model's other weights take their memory."""
        tensors = weights.tensors
        size = math.prod(tensors.shapes[f"{module}.weight"])
        has_room = available_memory() > _ROOM * tensors.nbytes
        self.linear = weights.linear(module)
        self.logits = buffer(self.linear.outputs)
        self._states = states
        self._whole = runtime.program()
        self.linear.record(self._whole, states, self.logits)

        self._coarse, self._screen = runtime.program(), None
        if has_room and not runtime.int8 and size >= _SCREENED_SHARE * tensors.elements:
            coarse = weights.quantized().linear(module)
            coarse.record(self._coarse, states, self.logits)
            self._screen = self.linear.screened_by(coarse)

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

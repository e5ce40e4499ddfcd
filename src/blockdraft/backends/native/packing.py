"""From a checkpoint's weights to the panels that the kernels stream."""

from collections.abc import Callable

import numpy as np

from blockdraft._kernels import PackedMatrix
from blockdraft.arrays import Array, Floats
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.store import PackedStore
from blockdraft.formats.weights import Checkpoint, Weight
from blockdraft.models.spec import Norm, Projection

_WEIGHTS_AT_ONCE = 1 << 18  # Few enough to stay in cache between widening and quantising.


class Packer:
    """A format of None keeps the checkpoint's own. Any other quantises, and goes to `store`."""

    def __init__(
        self,
        runtime: Runtime,
        checkpoint: Checkpoint,
        format_for: Callable[[Projection], str | None] | str | None = None,
        store: PackedStore | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self._runtime, self._format_for, self._store = runtime, format_for, store

    def norm(self, norm: Norm) -> Floats:
        return self.checkpoint.floats(f"{norm.module}.weight") + np.float32(norm.offset)

    def module(self, name: str) -> PackedMatrix:
        outputs, inputs = self.checkpoint.shapes[f"{name}.weight"]
        return self.matrix(Projection(name, outputs, inputs, f"{name}.bias" in self.checkpoint))

    def matrix(self, projection: Projection, after: Norm | None = None) -> PackedMatrix:
        """`after` is the norm that makes its input, whose weight tells which inputs matter most."""
        runtime, checkpoint, rows = self._runtime, self.checkpoint, projection.rows
        name, choice = f"{projection.module}.weight", self._format_for
        fitted = choice(projection) if callable(choice) else choice

        def panels() -> Array:
            weighs = fitted and after and after.size == projection.inputs
            importance = _importance(self.norm(after)) if after and weighs else None
            return _pack(runtime, checkpoint.weight(name)[rows], fitted, importance)

        key = f"{name}.{rows.start}.{fitted}"
        packed = self._store.get(key, panels) if self._store and fitted else panels()
        bias = checkpoint.floats(f"{projection.module}.bias", rows) if projection.bias else None
        return PackedMatrix(
            runtime.kernels,
            fitted or checkpoint.format_of(name),
            *(projection.outputs, projection.inputs, packed),
            None if bias is None else _padded(bias, runtime.kernels.panel),
        )


def pack(runtime: Runtime, weight: Weight, fitted: str | None = None) -> PackedMatrix:
    """A matrix that belongs to no checkpoint."""
    packed = _pack(runtime, weight, fitted, None)
    return PackedMatrix(runtime.kernels, fitted or weight.format, len(weight), weight.width, packed)


def packed_bytes(runtime: Runtime, format: str, outputs: int, inputs: int) -> int:
    return -(-outputs // runtime.kernels.panel) * runtime.kernels.panel_bytes(format, inputs)


def _pack(runtime: Runtime, weight: Weight, fitted: str | None, importance: Floats | None) -> Array:
    kernels, format = runtime.kernels, fitted or weight.format
    shape = -(-len(weight) // kernels.panel), kernels.panel_bytes(format, weight.width)
    panels = runtime.allocate(shape)
    matrix = PackedMatrix(kernels, format, len(weight), weight.width, panels)
    if importance is None:
        importance = np.ones(weight.width, np.float32)
    step = max(1, _WEIGHTS_AT_ONCE // (kernels.panel * weight.width))
    for first in range(0, len(panels), step):
        part = weight[first * kernels.panel : (first + step) * kernels.panel]
        rows = part.floats().view(np.uint8) if fitted else part.data
        matrix.pack(first, _padded(rows, kernels.panel), importance)
    return panels


def _importance(norm_weight: Floats) -> Floats:
    squares = np.square(np.nan_to_num(norm_weight).clip(-1e9, 1e9))
    importance: Floats = squares / (squares.mean() + np.float32(1e-30)) + np.float32(0.5)
    return importance


def _padded(array: Array, multiple: int) -> Array:
    """Zero bytes are zero weights in every format."""
    missing = -len(array) % multiple
    return np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1)) if missing else array

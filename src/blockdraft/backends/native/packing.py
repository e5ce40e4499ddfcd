"""From a checkpoint's weights to the panels that the kernels stream."""

from collections.abc import Callable, Sequence

import numpy as np

from blockdraft._kernels import PackedMatrix
from blockdraft.arrays import Array, Floats
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.store import PackedStore
from blockdraft.formats.weights import Checkpoint, Weight
from blockdraft.models.spec import Norm, Projection, Tensor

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
        if not norm.module:
            return np.full(norm.size, norm.offset, np.float32)
        return self.checkpoint.floats(f"{norm.module}.weight") + np.float32(norm.offset)

    def tensor(self, tensor: Tensor) -> Floats:
        return self.checkpoint.floats(tensor.name)

    def module(self, name: str) -> PackedMatrix:
        outputs, inputs = self.checkpoint.shapes[f"{name}.weight"]
        return self.matrix(Projection(name, outputs, inputs, f"{name}.bias" in self.checkpoint))

    def matrix(self, projection: Projection, after: Norm | None = None) -> PackedMatrix:
        """`after` is the norm that makes its input, whose weight tells which inputs matter most."""
        runtime, checkpoint, panel = self._runtime, self.checkpoint, self._runtime.kernels.panel
        name, choice = f"{projection.module}.weight", self._format_for
        fitted = choice(projection) if callable(choice) else choice
        count, rows = projection.experts or 1, projection.rows

        def panels() -> Array:
            weighs = fitted and after and after.size == projection.inputs
            importance = _importance(self.norm(after)) if after and weighs else None
            whole, size = checkpoint.weight(name), projection.stored_rows
            matrices = [whole[i * size : (i + 1) * size][rows] for i in range(count)]
            return _pack(runtime, matrices, fitted, importance)

        key = f"{name}.{projection.rows_before}.{fitted}"
        packed = self._store.get(key, panels) if self._store and fitted else panels()
        bias = None
        if projection.bias:
            biases = checkpoint.floats(f"{projection.module}.bias").reshape(count, -1)
            bias = np.concatenate([_padded(each[rows], panel) for each in biases])
        outputs = len(packed) * panel if projection.experts else projection.outputs
        format = fitted or checkpoint.format_of(name)
        return PackedMatrix(runtime.kernels, format, outputs, projection.inputs, packed, bias)


def pack(runtime: Runtime, weight: Weight, fitted: str | None = None) -> PackedMatrix:
    """A matrix that belongs to no checkpoint."""
    packed = _pack(runtime, [weight], fitted, None)
    return PackedMatrix(runtime.kernels, fitted or weight.format, len(weight), weight.width, packed)


def packed_bytes(runtime: Runtime, format: str, projection: Projection) -> int:
    panels = -(-projection.outputs // runtime.kernels.panel) * (projection.experts or 1)
    return panels * runtime.kernels.panel_bytes(format, projection.inputs)


def _pack(
    runtime: Runtime, matrices: Sequence[Weight], fitted: str | None, importance: Floats | None
) -> Array:
    """Matrices of one shape, one after another, each in whole panels."""
    kernels, width, format = runtime.kernels, matrices[0].width, fitted or matrices[0].format
    each = -(-len(matrices[0]) // kernels.panel)
    panels = runtime.allocate((len(matrices) * each, kernels.panel_bytes(format, width)))
    packed = PackedMatrix(kernels, format, len(panels) * kernels.panel, width, panels)
    if importance is None:
        importance = np.ones(width, np.float32)
    step = max(1, _WEIGHTS_AT_ONCE // (kernels.panel * width)) if fitted else max(1, each - 1)
    for index, matrix in enumerate(matrices):
        for first in range(0, each, step):
            part = matrix[first * kernels.panel : (first + step) * kernels.panel]
            rows = part.floats().view(np.uint8) if fitted else part.data
            packed.pack(index * each + first, _padded(rows, kernels.panel), importance)
    return panels


def _importance(norm_weight: Floats) -> Floats:
    squares = np.square(np.nan_to_num(norm_weight).clip(-1e9, 1e9))
    importance: Floats = squares / (squares.mean() + np.float32(1e-30)) + np.float32(0.5)
    return importance


def _padded(array: Array, multiple: int) -> Array:
    """Zero bytes are zero weights in every format."""
    missing = -len(array) % multiple
    return np.pad(array, [(0, missing)] + [(0, 0)] * (array.ndim - 1)) if missing else array

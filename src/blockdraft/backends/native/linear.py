"""A weight matrix, repacked once into the panels that the kernels stream."""

from typing import Any

import numpy as np

from blockdraft._kernels import INT8_BLOCK_BYTES, QUANT_BLOCK, Epilogue, Program, Screen
from blockdraft.arrays import BFLOAT16, Array, Floats, Ints, to_float32
from blockdraft.backends.native.runtime import Runtime

_WEIGHTS_PER_COPY = 1 << 18  # Few enough to stay in cache while they are rearranged.


class Linear:
    def __init__(
        self, runtime: Runtime, packed: Array, outputs: int, bias: Array | None = None
    ) -> None:
        self.outputs, self._packed = outputs, packed
        self._kernels = kernels = runtime.kernels
        self._bias = None if bias is None else pad(to_float32(bias), kernels.panel)
        self._lanes = _lanes(kernels.panel, packed.dtype)

    @classmethod
    def of(cls, runtime: Runtime, weight: Array, bias: Array | None = None) -> "Linear":
        return cls(runtime, pack(runtime, weight), len(weight), bias)

    def record(
        self, program: Program, x: Floats, out: Floats, epilogue: Epilogue = Epilogue.STORE
    ) -> None:
        program.linear(x, self._packed, self._bias, out, epilogue)

    def screened_by(self, coarse: "Linear") -> Screen:
        """`coarse` is this matrix in int8. Neither may have a bias."""
        return Screen(self._kernels, self._packed, coarse._packed)

    def rows(self, indices: Ints) -> Array:
        """Rows of an unquantised matrix, so that a tied embedding is stored only once."""
        panels, places = np.divmod(indices, self._kernels.panel)
        rows: Array = self._packed[panels, :, self._lanes[places]]
        return rows


def pack(runtime: Runtime, weight: Array) -> Array:
    """`weight` is [outputs, inputs]. It keeps its precision, unless the runtime quantises."""
    panel = runtime.kernels.panel
    panels = pad(weight, panel).reshape(-1, panel, weight.shape[1])
    return (_pack_int8 if runtime.int8 else _pack_floats)(runtime, panels)


def _lanes(panel: int, dtype: np.dtype[Any]) -> Ints:
    """Where in a panel's line each of its outputs lies. bfloat16 alternates the halves."""
    lanes = np.arange(panel)
    return lanes.reshape(-1, 2, 4).transpose(1, 0, 2).ravel() if dtype == BFLOAT16 else lanes


def _pack_floats(runtime: Runtime, panels: Array) -> Array:
    count, panel, inputs = panels.shape
    packed = runtime.allocate((count, inputs, panel), panels.dtype)
    order = np.argsort(_lanes(panel, panels.dtype))
    for part in _parts(panels):
        packed[part] = panels[part].take(order, axis=1).transpose(0, 2, 1)
    return packed


def _pack_int8(runtime: Runtime, panels: Array) -> Array:
    count, panel, inputs = panels.shape
    shape = count, -(-inputs // QUANT_BLOCK), panel * INT8_BLOCK_BYTES
    packed = runtime.allocate(shape, np.dtype(np.int8))
    for part in _parts(panels):
        runtime.kernels.pack_int8(np.ascontiguousarray(to_float32(panels[part])), packed[part])
    return packed


def _parts(panels: Array) -> list[slice]:
    step = max(1, _WEIGHTS_PER_COPY // panels[0].size)
    return [slice(start, start + step) for start in range(0, len(panels), step)]


def pad(array: Array, multiple: int) -> Array:
    missing = -len(array) % multiple
    if not missing:
        return array
    return np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)])

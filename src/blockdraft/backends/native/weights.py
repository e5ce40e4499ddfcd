"""A checkpoint's modules as the layers that the kernels run."""

from collections.abc import Sequence

import numpy as np

from blockdraft.arrays import Array, to_float32
from blockdraft.backends.native.linear import Linear, pack, pad
from blockdraft.backends.native.runtime import Runtime
from blockdraft.backends.native.store import PackedStore
from blockdraft.formats.safetensors import Tensors


class Weights:
    def __init__(
        self, runtime: Runtime, tensors: Tensors, store: PackedStore | None = None
    ) -> None:
        self.tensors = tensors
        self._runtime, self._store = runtime, store

    def quantized(self) -> "Weights":
        return Weights(self._runtime.quantizing(True), self.tensors, self._store)

    def linear(self, *modules: str, gated: bool = False) -> Linear:
        """Join modules that read one input. If `gated`, they are a gate and what it gates."""
        runtime, tensors = self._runtime, self.tensors

        def joined(suffix: str) -> Array:
            parts = [tensors[f"{module}.{suffix}"] for module in modules]
            if len({part.dtype for part in parts}) > 1:
                parts = [to_float32(part) for part in parts]
            if gated:
                return _alternate(parts, runtime.kernels.panel // 2)
            return np.concatenate(parts) if len(parts) > 1 else parts[0]

        def packed() -> Array:
            return pack(runtime, joined("weight"))

        name = "+".join(modules) + (".int8" if runtime.int8 else "")
        matrix = self._store.get(name, packed) if self._store else packed()
        outputs = sum(tensors.shapes[f"{module}.weight"][0] for module in modules)
        bias = joined("bias") if f"{modules[0]}.bias" in tensors else None
        return Linear(runtime, matrix, outputs, bias)


def _alternate(parts: Sequence[Array], run: int) -> Array:
    """Take `run` rows from each part in turn."""
    row = parts[0].shape[1:]
    runs = [pad(part, run).reshape(-1, run, *row) for part in parts]
    return np.concatenate(runs, axis=1).reshape(-1, *row)

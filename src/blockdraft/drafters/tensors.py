"""The tensors in a drafter's folder, as the DFlash authors would have stored them."""

from pathlib import Path

import numpy as np

from blockdraft.arrays import Array, to_float32
from blockdraft.drafters.eight_bit import EightBitTensors
from blockdraft.drafters.spellings import Conventions

_ROTATED = tuple(
    f".{x}_{part}" for x in "qk" for part in ("proj.weight", "proj.bias", "norm.weight")
)


class FolderTensors(EightBitTensors):
    def __init__(self, folder: Path, conventions: Conventions, head_dim: int) -> None:
        self._conventions, self._head_dim = conventions, head_dim
        super().__init__(folder)
        self.files = [*self.files, folder / "config.json"]

    def format_of(self, name: str) -> str:
        return "F32" if self._is_offset(name) else super().format_of(name)

    def __getitem__(self, name: str) -> Array:
        tensor = super().__getitem__(name)
        if self._conventions.interleaved and name.endswith(_ROTATED):
            pairs = np.arange(len(tensor)).reshape(-1, self._head_dim // 2, 2)
            tensor = tensor[pairs.transpose(0, 2, 1).ravel()]
        return to_float32(tensor) + np.float32(1) if self._is_offset(name) else tensor

    def _is_offset(self, name: str) -> bool:
        return self._conventions.offset_norms and name.endswith("norm.weight")

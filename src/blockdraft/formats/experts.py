"""Every way in which safetensors hold experts, as three stacks of [experts, outputs, inputs]."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np

from blockdraft.arrays import Array
from blockdraft.formats.safetensors import Tensors
from blockdraft.formats.weights import FLOAT_FORMATS, Checkpoint, Weight

_APART = re.compile(r"(.*\.experts)\.0\.(\w+_proj|w[123])\.weight")
_NUMBERED = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_TOGETHER = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks)")


class StackedExperts(Checkpoint):
    """They become `experts.gate_proj.weight` and so on. Tensors that fit no pattern are left."""

    def __init__(self, tensors: Tensors) -> None:
        self.source, self.files, self._tensors = tensors.source, tensors.files, tensors
        self.shapes = dict(tensors.shapes)
        self._made: dict[str, tuple[str, Callable[[], Weight]]] = {}
        for name in tensors.shapes:
            if match := _APART.fullmatch(name):
                self._stack(*match.groups())
            elif match := _TOGETHER.fullmatch(name):
                self._split(name, *match.groups())

    def format_of(self, name: str) -> str:
        return self._made[name][0] if name in self._made else self._tensors.format_of(name)

    def weight(self, name: str) -> Weight:
        return self._made[name][1]() if name in self._made else self._tensors.weight(name)

    def _stack(self, module: str, projection: str) -> None:
        tensors, names = self._tensors, [f"{module}.0.{projection}.weight"]
        kind = shape, format = tensors.shapes[names[0]], tensors.format_of(names[0])
        while (name := f"{module}.{len(names)}.{projection}.weight") in tensors:
            if (tensors.shapes[name], tensors.format_of(name)) != kind:
                break
            names.append(name)
        for name in names:
            del self.shapes[name]
        stacked = f"{module}.{_NUMBERED.get(projection, projection)}.weight"
        self.shapes[stacked] = (len(names), *shape)
        self._made[stacked] = format, lambda: Weight.of(np.stack([tensors[x] for x in names]))

    def _split(self, name: str, module: str, projection: str, suffix: str) -> None:
        """gpt-oss, which alone has biases, alternates gate and up."""
        tensors, shape = self._tensors, self.shapes[name]
        alternating, format = f"{module}.{projection}_proj_bias" in tensors, tensors.format_of(name)
        scales = name.replace("_blocks", "_scales")
        if suffix == "_blocks":
            whole = tensors.shapes.get(scales) == shape[:3] and shape[3:] == (16,)
            if not (whole and format == tensors.format_of(scales) == "U8"):
                return
            del self.shapes[scales]
            shape, format = (*shape[:2], 32 * shape[2]), "MXFP4"
        elif len(shape) != 3 - bool(suffix) or format not in FLOAT_FORMATS:
            return
        elif transposed := not suffix and self._is_transposed(module):
            shape = shape[0], shape[2], shape[1]

        def read(rows: slice) -> Weight:
            if suffix == "_blocks":
                return _mxfp4(tensors[name][:, rows], tensors[scales][:, rows])
            return Weight.of(
                (tensors[name].swapaxes(1, 2) if transposed else tensors[name])[:, rows]
            )

        del self.shapes[name]
        parts = projection.split("_")
        size = shape[1] // len(parts)
        for index, part in enumerate(parts):
            rows = (
                slice(index, None, len(parts))
                if alternating
                else slice(index * size, (index + 1) * size)
            )
            own = f"{module}.{part}_proj.{'bias' if suffix == '_bias' else 'weight'}"
            self.shapes[own] = (shape[0], -(-shape[1] // len(parts)), *shape[2:])
            self._made[own] = format, partial(read, rows)

    def _is_transposed(self, module: str) -> bool:
        """gpt-oss and Qwen3-VL put inputs first. Only then are these two sizes both the width."""
        up, down = (self._tensors.shapes.get(f"{module}.{x}_proj", ()) for x in ("gate_up", "down"))
        return up[1:2] == down[2:]


def _mxfp4(blocks: Array, exponents: Array) -> Weight:
    """Here a byte holds neighbours. In GGUF's blocks it holds weights 16 apart."""
    out = np.empty((*exponents.shape, 17), np.uint8)
    out[..., 0] = exponents
    for expert, own in zip(blocks, out, strict=True):
        low, high = expert[..., :8], expert[..., 8:]
        own[..., 1::2], own[..., 2::2] = low & 15 | high << 4, low >> 4 | high & 240
    return Weight("MXFP4", out.reshape(-1, 17 * exponents.shape[2]), 32 * exponents.shape[2])

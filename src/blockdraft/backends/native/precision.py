"""Three separate choices: the weights' formats, the cache's type, and the head's screen."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from blockdraft.backends.memory import available_memory
from blockdraft.backends.native.packing import packed_bytes
from blockdraft.backends.native.runtime import Runtime
from blockdraft.formats.weights import FLOAT_FORMATS
from blockdraft.models.checkpoint import TargetCheckpoint
from blockdraft.models.spec import HEAD, ModelSpec, Projection

QUANTIZATIONS = ("int8", "int4")
_SCREENED_SHARE = 0.1  # Of the model. A smaller head is not worth the memory of a second copy.
_ROOM = 2  # Times the model's size. With less free memory, the caches need it more.


@dataclass(frozen=True)
class Precision:
    name: str  # For people.
    formats: Mapping[Projection, str]  # Of the matrices that are quantised as they load.
    half_cache: bool
    screen: bool

    @classmethod
    def choose(cls, checkpoint: TargetCheckpoint, quantize: str | None = None) -> "Precision":
        """Beside quantised weights, a float16 cache loses little and a screen gains little."""
        spec, weights = checkpoint.spec, checkpoint.weights
        if quantize:
            eight = dict.fromkeys(_matrices(spec), "int8")
            return cls(quantize, eight if quantize == "int8" else _int4(spec), True, False)
        usual = weights.format_of(f"{spec.layers[0].feed_forward.body.up.module}.weight")
        if checkpoint.is_quantized:
            return cls(usual, {}, half_cache=True, screen=False)
        elements = sum(x.outputs * x.inputs for x in _matrices(spec))
        size = elements * FLOAT_FORMATS[usual].itemsize
        pays = math.prod(weights.shapes[HEAD]) >= _SCREENED_SHARE * elements
        # Scaling or capping can round two logits to one value, which the screen would not see.
        plain = spec.logit_scale == 1 and not spec.logit_cap
        return cls(usual, {}, False, pays and plain and available_memory() > _ROOM * size)

    def packed_bytes(self, checkpoint: TargetCheckpoint, runtime: Runtime) -> int:
        def size(x: Projection) -> int:
            format = self.formats.get(x) or checkpoint.weights.format_of(f"{x.module}.weight")
            return packed_bytes(runtime, format, x.outputs, x.inputs)

        return sum(map(size, _matrices(checkpoint.spec)))


def _matrices(spec: ModelSpec) -> list[Projection]:
    parts = [part for layer in spec.layers for part in layer.parts()]
    return [spec.head, *(part for part in parts if isinstance(part, Projection))]


def _int4(spec: ModelSpec) -> dict[Projection, str]:
    """Four bits, but more for the matrices whose errors cost most for their size."""
    formats = dict.fromkeys(_matrices(spec), "int4") | {spec.head: "int5"}
    for index, layer in enumerate(spec.layers):
        formats[layer.mixer.body.v] = "int6"
        if not 0.45 <= index / len(spec.layers) < 0.7:
            formats[layer.feed_forward.body.down] = "int5"
    return formats

"""Safetensors files, sharded or not, read one tensor at a time and checked by name and shape."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from blockdraft.arrays import BFLOAT16, Array, Floats, to_float32
from blockdraft.errors import BlockdraftError
from blockdraft.files import read_json, replacing

WEIGHTS = "model.safetensors"
Shapes = dict[str, tuple[int, ...]]
_FLOAT_TYPES: dict[str, Any] = {"BF16": BFLOAT16, "F16": np.float16, "F32": np.float32}
_INTEGER_TYPES = {"I8": np.int8, "U16": np.uint16, "I32": np.int32, "I64": np.int64}
_TYPES = _FLOAT_TYPES | _INTEGER_TYPES | {"BOOL": np.bool_}


def weight_files(folder: Path) -> list[Path]:
    """The files in which a checkpoint's weights should be."""
    index = folder / f"{WEIGHTS}.index.json"
    if (folder / WEIGHTS).exists() or not index.exists():
        return [folder / WEIGHTS]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise BlockdraftError(f"{index} has no weight_map; download the model again")
    return [folder / name for name in sorted(set(map(str, shards.values())))]


def save_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    dense = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    specs = {
        name: TensorSpec(
            dtype="bfloat16" if tensor.dtype == BFLOAT16 else tensor.dtype.name,
            shape=tensor.shape,
            data_ptr=tensor.ctypes.data,
            data_len=tensor.nbytes,
        )
        for name, tensor in dense.items()
    }
    with replacing(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode  # The library would leave the file to its owner alone.
        try:
            serialize_file(specs, temporary, metadata={"format": "pt"})
        except SafetensorError as error:
            raise BlockdraftError(f"cannot write {path} ({error}); free some space") from error
        temporary.chmod(mode)


class _Entry(NamedTuple):
    path: Path
    offset: int
    end: int
    type: str


class Tensors:
    """The tensors of a checkpoint folder or of one file, by name."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.shapes: Shapes = {}
        self._entries: dict[str, _Entry] = {}
        for path in weight_files(source) if source.is_dir() else [source]:
            self._index(path)

    def _index(self, path: Path) -> None:
        if not path.is_file():
            raise BlockdraftError(
                f"{path} is missing; weights must be in safetensors files (pickles are not loaded)"
            )
        # The library validates the file, but cannot hand bfloat16 to NumPy.
        try:
            safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise BlockdraftError(
                f"{path} is truncated or damaged ({error}); download or copy it again"
            ) from error
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            self.shapes[name] = tuple(entry["shape"])
            begin, end = entry["data_offsets"]
            self._entries[name] = _Entry(path, data + begin, data + end, entry["dtype"])

    @property
    def nbytes(self) -> int:
        return sum(entry.end - entry.offset for entry in self._entries.values())

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def __getitem__(self, name: str) -> Array:
        """A read-only view of the file, whose pages are released with it."""
        path, offset, _, kind = self._entries[name]
        shape = self.shapes[name]
        if not math.prod(shape):
            return np.empty(shape, _TYPES[kind])
        return np.asarray(np.memmap(path, _TYPES[kind], "r", offset, shape))

    def floats(self, name: str, rows: slice = slice(None)) -> Floats:
        return np.array(to_float32(self[name][rows]))

    def check(self, expected: Shapes, *, redundant: tuple[str, ...] = ()) -> None:
        """Refuse missing, misshapen and unknown tensors, but for names ending in `redundant`."""
        remedy = "config.json and the weights must come from the same model"
        for name, shape in expected.items():
            if name not in self.shapes:
                raise BlockdraftError(f"{self.source} lacks the tensor {name}; {remedy}")
            if self._entries[name].type not in _FLOAT_TYPES:
                raise BlockdraftError(
                    f"{name} in {self.source} is {self._entries[name].type}; "
                    "use a bfloat16, float16 or float32 checkpoint"
                )
            if self.shapes[name] != shape:
                raise BlockdraftError(
                    f"{name} in {self.source} has shape {self.shapes[name]}, not {shape}; {remedy}"
                )
        for name in self.shapes:
            if name not in expected and not name.endswith(redundant):
                raise BlockdraftError(
                    f"{self.source} has the tensor {name}, which blockdraft cannot apply; "
                    "use a checkpoint without that feature"
                )

"""Safetensors files, sharded or not, read one tensor at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError, TensorSpec, safe_open, serialize_file

from blockdraft.arrays import BFLOAT16, Array
from blockdraft.errors import BlockdraftError
from blockdraft.files import read_json, replacing
from blockdraft.formats.unfinished import Extent
from blockdraft.formats.weights import FLOAT_FORMATS, Checkpoint, Shapes, Weight

WEIGHTS = "model.safetensors"
_INTEGER_TYPES = {"U8": np.uint8, "I8": np.int8, "U16": np.uint16, "I32": np.int32, "I64": np.int64}
_TYPES = FLOAT_FORMATS | _INTEGER_TYPES | {"BOOL": np.bool_}


def weight_files(folder: Path) -> list[Path]:
    """The files in which a checkpoint's weights should be."""
    whole, index, config = (folder / x for x in (WEIGHTS, f"{WEIGHTS}.index.json", "config.json"))
    if config.is_file() and (named := read_json(config).get("transformers_weights")):
        whole = index = folder / str(named)
    if index.suffix != ".json" or not index.exists() or (whole != index and whole.exists()):
        return [whole]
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


class Tensors(Checkpoint):
    """The tensors of a checkpoint folder or of one file, by name."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.shapes: Shapes = {}
        self._entries: dict[str, _Entry] = {}
        self.files = weight_files(source) if source.is_dir() else [source]
        for path in self.files:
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
    def extents(self) -> list[Extent]:
        return [Extent(x.path, x.offset, x.end, self.shapes[k]) for k, x in self._entries.items()]

    def __getitem__(self, name: str) -> Array:
        """A read-only view of the file, whose pages are released with it."""
        path, offset, _, kind = self._entries[name]
        shape = self.shapes[name]
        if not math.prod(shape):
            return np.empty(shape, _TYPES[kind])
        return np.asarray(np.memmap(path, _TYPES[kind], "r", offset, shape))

    def format_of(self, name: str) -> str:
        return self._entries[name].type

    def weight(self, name: str) -> Weight:
        return Weight.of(self[name])

"""A GGUF file's tensors under a spec's names. Its own names follow from each tensor's role."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blockdraft.arrays import Ints
from blockdraft.formats.gguf.reader import GgufFile
from blockdraft.formats.weights import Checkpoint, Weight
from blockdraft.models.parts import fused
from blockdraft.models.spec import EMBEDDING, Layer, ModelSpec, Norm, Projection


class _Stored(NamedTuple):
    name: str
    rows: slice = slice(None)
    head_dim: int = 0  # If set, rows i and i + half of each head have become rows 2i and 2i + 1.
    offset: float = 0  # What the converter has added to a norm.


class GgufWeights(Checkpoint):
    def __init__(self, file: GgufFile, spec: ModelSpec, *, interleaved: bool) -> None:
        self.source, self.files, self._file = file.source, file.files, file
        head = "output" if "output.weight" in file.shapes else "token_embd"
        modules = {
            EMBEDDING.removesuffix(".weight"): _Stored("token_embd"),
            spec.head.module: _Stored(head),
            spec.norm.module: _Stored("output_norm", offset=spec.norm.offset),
        }
        for index, layer in enumerate(spec.layers):
            is_fused = f"blk.{index}.attn_qkv.weight" in file.shapes
            for part, stored in _roles(layer, interleaved, is_fused):
                offset = part.offset if isinstance(part, Norm) else 0
                modules[part.module] = stored._replace(
                    name=f"blk.{index}.{stored.name}", offset=offset
                )

        needed = {}
        for name in spec.shapes():
            module, _, kind = name.rpartition(".")
            needed[name] = modules[module]._replace(name=f"{modules[module].name}.{kind}")
        used = {stored.name for stored in needed.values()}
        self._stored = {name: _Stored(name) for name in file.shapes if name not in used} | needed
        self.shapes = {}
        for name, stored in self._stored.items():
            if shape := file.shapes.get(stored.name):
                self.shapes[name] = (len(range(shape[0])[stored.rows]), *shape[1:])

    def stored_name(self, name: str) -> str:
        return self._stored[name].name

    def format_of(self, name: str) -> str:
        return self._file.types[self._stored[name].name]

    def weight(self, name: str) -> Weight:
        stored, file = self._stored[name], self._file
        data, shape = file.raw(stored.name), file.shapes[stored.name]
        weight = Weight(file.types[stored.name], data.reshape(-1, data.shape[-1]), shape[-1])
        rows: slice | Ints = stored.rows
        if stored.head_dim:
            pairs = np.arange(shape[0])[rows].reshape(-1, stored.head_dim // 2, 2)
            rows = pairs.transpose(0, 2, 1).ravel()
        if len(shape) == 1:
            return Weight.of(weight.floats()[0, rows] - np.float32(stored.offset))
        return weight[rows]


def _roles(
    layer: Layer, interleaved: bool, is_fused: bool
) -> Iterator[tuple[Norm | Projection, _Stored]]:
    attention, mlp = layer.mixer.body, layer.feed_forward.body
    for part, role in [
        (layer.mixer.norm, "attn_norm"),
        (attention.q_norm, "attn_q_norm"),
        (attention.k_norm, "attn_k_norm"),
        (attention.o, "attn_output"),
        (layer.mixer.post_norm, "post_attention_norm"),
        (layer.feed_forward.norm, "ffn_norm"),
        (mlp.gate, "ffn_gate"),
        (mlp.up, "ffn_up"),  # A module that fuses it with the gate keeps this name.
        (mlp.down, "ffn_down"),
        (layer.feed_forward.post_norm, "post_ffw_norm"),
    ]:
        if part:
            yield part, _Stored(role)

    if attention.q.module == attention.k.module:
        yield attention.q, _Stored("attn_qkv")
        return
    qkv = attention.q, attention.k, attention.v
    for letter, part, place in zip("qkv", qkv, fused("", qkv), strict=True):
        # The last part is left open, so that a tensor with too many rows shows a wrong shape.
        rows = slice(place.rows.start, place.rows.stop if place.rows_after else None)
        stored = _Stored("attn_qkv", rows) if is_fused else _Stored(f"attn_{letter}")
        yield part, stored._replace(head_dim=attention.head_dim * (interleaved and letter != "v"))

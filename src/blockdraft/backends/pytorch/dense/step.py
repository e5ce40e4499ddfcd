"""A lone sequence's decoding step, in shapes so fixed that a row's bits depend only on its text.

Libraries choose a kernel, and with it the order of each sum, by shape. So every pass has the same
number of rows, and what a row attends to is laid out by its position alone:

- The last `WINDOW` positions are gathered for each row, since guesses lie in the cache in the
  order of their tree.
- Earlier positions are all committed. They are read in place, up to the bucket of the position.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from blockdraft.arrays import Ints
from blockdraft.backends.pytorch.dense.cache import SMALLEST_BUCKET, DenseCache, Home, bucket
from blockdraft.backends.pytorch.dense.graphs import Recorder
from blockdraft.backends.pytorch.dense.layers import Layers, Rows, features_of
from blockdraft.engine.tree import Tree

WINDOW = 64  # No tree may be deeper.
_RECOMPILATIONS = 128  # Every model and kind of layer in a process counts towards it.
_LONG_SPAN = 4096  # From here on, the compiler sums in another way on a CPU.

Result = tuple[Tensor, list[Tensor]]  # Logits, and each layer's output.
Product = Callable[[Tensor, Tensor], Tensor]
Fused = Callable[[Rows, Tensor, int], list[Tensor]]  # A stand-in for `FixedStep._run_layers`.


class FixedStep:
    def __init__(self, model: Any, device: torch.device, compiler: Any = None) -> None:
        def compiled(part: Any, dynamic: bool = False) -> Any:
            if not compiler:
                return part
            made = torch.compile(part, fullgraph=True, dynamic=dynamic, backend=compiler)
            return torch._dynamo.config.patch(recompile_limit=_RECOMPILATIONS)(made)

        self.rows = 4 if device.type == "cpu" else 16  # About as many as cost no more than one.
        self._head = model.get_output_embeddings()
        self._layers = Layers(model.model, compiled)
        self.fused: Fused | None = None
        self._weigh = compiled(_weigh, dynamic=True)  # Once for all buckets.
        self._product = product_for(device, model.dtype)
        self._scale = torch.tensor(model.model.layers[0].self_attn.head_dim ** -0.5, device=device)
        # For each row: its token, its position, its slot, and the slots of its window.
        self._inputs = torch.zeros(self.rows, 3 + WINDOW, dtype=torch.int64, device=device)
        self._home: Home | None = None
        self._graphs: dict[int, Callable[[], Result]] = {}

    @torch.no_grad()
    def warm_up(self, data: Tensor) -> None:
        """Compile all that a cache like `data` can need."""
        layers, _, heads, _, dim = data.shape
        for span in (SMALLEST_BUCKET, _LONG_SPAN):
            self._run(data.new_zeros(2, heads, span, dim).expand(layers, -1, -1, -1, -1), span)

    @torch.no_grad()
    def record(self, recorder: Recorder, data: Tensor) -> None:
        """Make a graph for each bucket that a cache in `data` can hold."""
        graphs, span = {}, data.shape[3]
        while span >= SMALLEST_BUCKET:  # The largest goes first, and leaves memory for the rest.
            graphs[span] = recorder.record(partial(self._run, data, span))
            span //= 2
        self._home, self._graphs = Home(data, recorder, self.rows), graphs

    def use_modules(self) -> None:
        """From now on, call the model's modules in every pass."""
        self._home, self._graphs, self.fused = None, {}, None

    def __call__(
        self, cache: DenseCache, tree: Tree, taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """The logits and the features of every node."""
        cache.reserve(cache.length + len(tree) + self.rows)
        is_home = self._home and self._home.admit(cache)
        logits, features = [], []
        for span, count, inputs in self._passes(_nodes(tree, cache.length)):
            self._inputs.copy_(torch.from_numpy(inputs), non_blocking=self._inputs.is_cuda)
            scores, outputs = self._graphs[span]() if is_home else self._run(cache.data, span)
            logits.append(scores[:count].to(torch.float32, copy=True))
            features.append(features_of(outputs, taps)[:count])
        return torch.cat(logits), torch.cat(features)

    def _passes(self, nodes: Ints) -> Iterator[tuple[int, int, Ints]]:
        """Each has a bucket, so many nodes, and as padding copies of the last, in later slots."""
        for span, group in groupby(nodes, lambda node: bucket(int(node[1]) + 1)):
            members = np.array(list(group))
            for first in range(0, len(members), self.rows):
                own = members[first : first + self.rows]
                inputs = own.take(range(self.rows), axis=0, mode="clip")
                inputs[:, 2] = own[0, 2] + np.arange(self.rows)
                yield span, len(own), inputs

    def _run(self, cache: Tensor, span: int) -> Result:
        columns = (*self._inputs[:, :3].unbind(1), self._inputs[:, 3:])
        rows = Rows(*(column.contiguous() for column in columns))
        outputs = (self.fused or self._run_layers)(rows, cache, span)
        return self._head(outputs[-1]), outputs

    def _run_layers(self, rows: Rows, cache: Tensor, span: int) -> list[Tensor]:
        (tokens, positions, slots, window), places = rows, torch.arange(span, device=cache.device)
        hidden = torch.cat([places > positions[:, None] - WINDOW, window < 0], dim=1)
        window = window.clamp(min=0)

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            cache[layer].index_copy_(2, slots, kv)
            far, near = cache[layer, :, :, :span], cache[layer][:, :, window]
            return self._attend(q, far, near, hidden)

        return self._layers(tokens, positions, attend)

    def _attend(self, q: Tensor, far: Tensor, near: Tensor, hidden: Tensor) -> Tensor:
        """K key-value heads with G query heads each, R rows, S slots, W in a window, D in a head.

        `q` is [K * G, R, D], `far` [2, K, S, D], `near` [2, K, R, W, D] and `hidden` [R, S + W].
        """
        (heads, rows), product = near.shape[1:3], self._product
        q = q.unflatten(0, (heads, -1)).transpose(1, 2).contiguous()  # [K, R, G, D]
        on_far = product(q.flatten(1, 2), far[0].mT).view(*q.shape[:3], -1)
        on_near = product(q.flatten(0, 1), near[0].flatten(0, 1).mT).view(*q.shape[:3], -1)
        weights = self._weigh(on_far, on_near, hidden, self._scale, q.dtype)
        mixed = product(weights[..., :-WINDOW].flatten(1, 2), far[1]).view(q.shape)
        mixed += product(weights[..., -WINDOW:].flatten(0, 1), near[1].flatten(0, 1)).view(q.shape)
        return mixed.to(q.dtype).transpose(0, 1).reshape(rows, -1)


def _nodes(tree: Tree, start: int) -> Ints:
    """A row of inputs for each node. Slots before the text's start are negative."""
    nodes = np.empty((len(tree), 3 + WINDOW), np.int64)
    nodes[:, 0], nodes[:, 1] = tree.tokens, start + np.array(tree.depths)
    nodes[:, 2] = nodes[:, -1] = start + np.arange(len(tree))
    nodes[0, 3:-1] = np.arange(start + 1 - WINDOW, start)
    for node in range(1, len(tree)):
        nodes[node, 3:-1] = nodes[tree.parents[node], 4:]
    return nodes


def _weigh(far: Tensor, near: Tensor, hidden: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    scores = torch.cat([far, near], dim=-1) * scale
    return scores.masked_fill(hidden[:, None], -torch.inf).softmax(dim=-1).to(dtype)


def product_for(device: torch.device, dtype: torch.dtype) -> Product:
    """One that gives float32, since a score rounded to bfloat16 can be off by a tenth."""
    if device.type != "cuda" or dtype == torch.float32:
        return _widened_product
    is_before_ampere = torch.cuda.get_device_capability(device) < (8, 0)
    return _widened_product if is_before_ampere and dtype == torch.bfloat16 else _mixed_product


def _widened_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a.float(), b.float())


def _mixed_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out_dtype=torch.float32)

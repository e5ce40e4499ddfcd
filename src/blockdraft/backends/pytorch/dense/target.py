"""The dense model as a target: the fixed step for a lone sequence, and one pass for any others."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from blockdraft.arrays import Array
from blockdraft.backends.pytorch.dense.cache import SMALLEST_BUCKET, DenseCache, bucket
from blockdraft.backends.pytorch.dense.graphs import Graph, Recorder
from blockdraft.backends.pytorch.dense.layers import Layers, features_of
from blockdraft.backends.pytorch.dense.step import WINDOW, FixedStep
from blockdraft.backends.pytorch.dense.wiring import is_stock, wiring
from blockdraft.backends.pytorch.sampling import Method, settings
from blockdraft.backends.pytorch.target import TorchTarget, visibility
from blockdraft.backends.pytorch.tensors import upload
from blockdraft.engine.protocols import Segment
from blockdraft.engine.sampling import Sampling
from blockdraft.errors import first_line

logger = logging.getLogger(__name__)

_MODELS = {f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")}
_HOME_SHARE = 8  # The graphs' cache takes at most one part in so many of the free memory.
_LARGEST_HOME = 1 << 15  # Tokens.


class DenseTarget(TorchTarget[DenseCache]):
    @staticmethod
    def supports(model: Any) -> bool:
        config = model.config
        return (
            type(model).__name__ in _MODELS
            and not (config.model_type == "mistral" and config.sliding_window)
            and "sliding_attention" not in getattr(config, "layer_types", ())
            and config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
            and len({parameter.device for parameter in model.parameters()}) == 1
        )

    def __init__(self, model: Any, name: str, *, fixed: bool = False, compiler: Any = None) -> None:
        """The step is `fixed` in any case on CUDA, where its padding is free, or if compiled."""
        super().__init__(model, name)
        is_fixed = fixed or compiler or self.device.type == "cuda"
        self._step = FixedStep(model, self.device, compiler) if is_fixed else None
        self._layers = Layers(model.model)
        self._choosers: dict[tuple[Method, int], Graph[Tensor]] = {}
        self.recorder: Recorder | None = None  # Set once the step replays as graphs.
        self._assumed_wiring: list[int] = []  # By the graphs and the fused kernels.
        if self._step and not self._fuse(self._step) and compiler:
            self._step.warm_up(self.new_cache(0).data)

    def _fuse(self, step: FixedStep) -> bool:
        """Whether it could. Float32 is left out: it has no fast product, and compiles slowly."""
        if self.device.type != "cuda" or self.dtype == torch.float32 or not is_stock(self.model):
            return False
        try:
            from blockdraft.backends.pytorch.dense.fused import run_layers

            step.fused = partial(run_layers, self.model.model)
            step.warm_up(self.new_cache(0).data)
        except Exception as error:  # Triton is missing, lacks a C compiler, or rejects this GPU.
            logger.warning("going on without fused kernels, more slowly: %s", first_line(error))
            step.fused = None
            return False
        self._assumed_wiring = wiring(self.model)
        return True

    def record_graphs(self, recorder: Recorder) -> bool:
        """Whether it could. Adapters can be switched, and quantised layers may ask the host."""
        projections = (x for name, x in self.model.named_modules() if name.endswith("_proj"))
        if not self._step or any(type(module) is not nn.Linear for module in projections):
            return False
        room = self.available_memory() // _HOME_SHARE // self.cache_bytes(1)
        slots = min(room // 2, self.max_positions, _LARGEST_HOME)
        try:
            self._step.record(recorder, self.new_cache(slots).data)
            self._record_choosers(recorder, self._step.rows)
        except RuntimeError as error:
            logger.warning("going on without CUDA graphs, more slowly: %s", first_line(error))
            return False
        self.recorder, self._assumed_wiring = recorder, wiring(self.model)
        return True

    def _record_choosers(self, recorder: Recorder, rows: int) -> None:
        logits = torch.zeros(rows, self.vocab_size, device=self.device)
        positions = torch.zeros(rows, dtype=torch.int64, device=self.device)
        rest = [x.to(self.device) for x in settings(Sampling(1, top_k=1), self.vocab_size)]
        for method, size in product(Method.every(self.vocab_size), (rows, 1)):
            inputs = logits[:size], positions[:size], *rest
            self._choosers[method, size] = Graph(recorder, method.choose, *inputs)

    def _choose(self, logits: Tensor, sampling: Sampling, positions: Tensor) -> Tensor:
        rows, method = len(logits), Method.of(sampling, self.vocab_size)
        if not (self.recorder and self._step and 0 < rows <= self._step.rows):
            return super()._choose(logits, sampling, positions)
        graph = self._choosers[method, 1 if rows == 1 else self._step.rows]
        return graph(logits, positions, *settings(sampling, self.vocab_size))[:rows].clone()

    def new_cache(self, expected_length: int) -> DenseCache:
        if self._step and self._assumed_wiring and wiring(self.model) != self._assumed_wiring:
            logger.warning("the model has changed, so it goes on without CUDA graphs, more slowly")
            self._step.use_modules()
            self.recorder, self._assumed_wiring = None, []
        heads = self.identity.layers, 2, self.config.num_key_value_heads
        data = self.embedding.new_zeros(*heads, bucket(expected_length), self.identity.head_dim)
        return DenseCache(data)

    def forward(
        self, segments: Sequence[Segment[DenseCache]], taps: tuple[int, ...]
    ) -> list[tuple[Tensor, Tensor]]:
        cache, tree, num_logits, _ = segments[0]
        if self._step and len(segments) == 1 and num_logits == len(tree) <= WINDOW:
            return [self._step(cache, tree, taps)]

        tokens: list[int] = []
        positions: list[int] = []
        scored: list[int] = []
        masks = []
        for cache, tree, num_logits, _ in segments:
            tokens += tree.tokens
            positions += [cache.length + depth for depth in tree.depths]
            scored += range(len(tokens) - num_logits, len(tokens))
            cache.reserve(span := cache.length + len(tree))
            if self._step:
                span += -span % SMALLEST_BUCKET
            masks.append(self._mask(visibility(tree, cache.length, span)))
        sizes = [len(segment.tree) for segment in segments]

        def attend(layer: int, q: Tensor, kv: Tensor) -> Tensor:
            parts = zip(segments, q.split(sizes, 1), kv.split(sizes, 2), masks, strict=True)
            return torch.cat(
                [_attend(x.cache.data[layer], x.cache.length, *own) for x, *own in parts]
            )

        inputs = [upload(np.array(x, np.int64), self.device) for x in (tokens, positions, scored)]
        outputs = self._layers(inputs[0], inputs[1], attend)
        logits = self.head(outputs[-1][inputs[2]]).split([x.num_logits for x in segments])
        return list(zip(logits, features_of(outputs, taps).split(sizes), strict=True))

    def _mask(self, visible: Array) -> Tensor:
        """Folding a group's heads into the rows reads each key once, with any attention kernel."""
        group = self.config.num_attention_heads // self.config.num_key_value_heads
        mask = self.embedding.new_zeros(visible.shape)
        return mask.masked_fill(upload(~visible, self.device), -torch.inf).repeat(group, 1)


def _attend(cache: Tensor, start: int, q: Tensor, kv: Tensor, mask: Tensor) -> Tensor:
    cache[:, :, start : start + q.shape[1]] = kv
    keys, values = cache[:, None, :, : mask.shape[1]]
    folded = q.reshape(1, cache.shape[1], -1, q.shape[-1])
    mixed = functional.scaled_dot_product_attention(folded, keys, values, mask)
    return mixed.reshape(q.shape).transpose(0, 1).flatten(1)

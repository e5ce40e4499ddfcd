"""The target model on the native kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from blockdraft._kernels import Program
from blockdraft.arrays import Array, Floats, Ints, to_float32
from blockdraft.backends.memory import available_memory
from blockdraft.backends.native.cache import KVCache
from blockdraft.backends.native.decoder import Activations, DecoderLayer, buffer
from blockdraft.backends.native.head import Head
from blockdraft.backends.native.runtime import MAX_ROWS, Runtime
from blockdraft.backends.native.store import PackedStore
from blockdraft.backends.native.weights import Weights
from blockdraft.engine.protocols import Segment, TargetOutput
from blockdraft.models.checkpoint import EMBEDDING, TargetCheckpoint


class NativeTarget:
    backend = "native"
    max_rows = MAX_ROWS
    forks = True
    batches = True
    refusal: str | None = None

    def __init__(self, checkpoint: TargetCheckpoint, runtime: Runtime) -> None:
        self.runtime = runtime
        self.config = config = checkpoint.decoder
        self.vocab_size = config.vocab_size
        self.identity = checkpoint.identity
        self.max_positions = self.identity.max_positions
        self.cache_bytes_per_token = self.new_cache(0).bytes_per_slot

        tensors = checkpoint.tensors
        weights = Weights(runtime, tensors, store := PackedStore(runtime, tensors))
        self._x = Activations(config)
        head_name = checkpoint.head_name.removesuffix(".weight")
        self.head = Head(runtime, weights, head_name, self._x.normed)
        # Tables that the head cannot give back stay mapped, so only rows in use take memory.
        self._head_table = tensors[checkpoint.head_name] if runtime.int8 else None
        self._embedding = None if checkpoint.head_name == EMBEDDING else tensors[EMBEDDING]
        self._layers = runtime.load_all(
            partial(DecoderLayer, config, weights, "model.", index)
            for index in range(config.layers)
        )
        self._norm = tensors.floats("model.norm.weight")
        store.save()
        self._bodies: dict[tuple[int, ...], tuple[Program, Floats]] = {}

    def available_memory(self) -> int:
        return available_memory()

    def embedding_rows(self, tokens: Ints) -> Array:
        return self.head_rows(tokens) if self._embedding is None else self._embedding[tokens]

    def head_rows(self, tokens: Ints) -> Array:
        table = self._head_table
        return self.head.linear.rows(tokens) if table is None else table[tokens]

    def new_cache(self, expected_length: int) -> KVCache:
        # Beside 8-bit weights, a 16-bit cache loses next to nothing.
        cache = KVCache(self.config, half=self.runtime.int8)
        cache.reserve(expected_length)
        return cache

    def verify(
        self, segments: Sequence[Segment[KVCache]], taps: tuple[int, ...]
    ) -> list[TargetOutput]:
        if taps not in self._bodies:
            self._bodies[taps] = self._record_body(taps)
        body, features = self._bodies[taps]

        tokens: list[int] = []
        positions: list[int] = []
        scored: list[int] = []
        outputs, screened = [], self.head.screens(segments)
        for cache, tree, num_logits, _ in segments:
            first, end = len(tokens), len(tokens) + len(tree)
            logits = self.head.logits[len(scored) : len(scored) + num_logits]
            choose = partial(self.head.choose, len(scored)) if screened else None
            outputs.append(TargetOutput(logits, features[first:end].__getitem__, choose))
            tokens += tree.tokens
            positions += [cache.length + depth for depth in tree.depths]
            scored += range(end - num_logits, end)

        x = self._x
        x.residual[: len(tokens)] = to_float32(self.embedding_rows(np.array(tokens)))
        x.set_positions(positions)
        body.run(len(tokens), [s.cache.segment(s.tree.parents) for s in segments])
        if 0 < len(scored) < len(tokens):
            x.normed[: len(scored)] = x.normed[scored]
        if scored:
            self.head.run(len(scored), screened=screened)
        return outputs

    def _record_body(self, taps: tuple[int, ...]) -> tuple[Program, Floats]:
        program, x, config = self.runtime.program(), self._x, self.config
        features = buffer(len(taps) * config.hidden_size)
        by_tap = features.reshape(MAX_ROWS, len(taps), config.hidden_size)
        for index, layer in enumerate(self._layers):
            layer.record(program, x, window=config.windows[index], causal=True)
            output = x.residual
            if layer is self._layers[-1]:
                program.norm(x.residual, self._norm, config.eps, x.normed)
                output = x.normed
            for place, tap in enumerate(taps):
                if tap == index:
                    program.copy(output, by_tap[:, place])
        return program, features

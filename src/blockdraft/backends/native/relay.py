"""The relay drafter on the native kernels."""

from collections.abc import Sequence

import numpy as np

from blockdraft._kernels import Epilogue, Program, find_largest
from blockdraft.arrays import Floats, Ints, to_float32
from blockdraft.backends.native.activations import buffer
from blockdraft.backends.native.backbone import FORMAT, Backbone
from blockdraft.backends.native.cache import KVCache
from blockdraft.backends.native.packing import pack
from blockdraft.backends.native.runtime import MAX_ROWS
from blockdraft.backends.native.target import NativeTarget
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.relay import RelayContext, RelayDrafter, Scored
from blockdraft.formats.weights import Weight


class NativeRelay(RelayDrafter[KVCache]):
    def __init__(self, checkpoint: DrafterCheckpoint, target: NativeTarget) -> None:
        super().__init__(checkpoint, target)
        config, runtime = checkpoint.config, target.runtime
        self._backbone = backbone = Backbone(checkpoint, runtime, FORMAT)
        self._x = x = backbone.x
        self._center = checkpoint.tensors.floats("relay.center")
        self._slots = checkpoint.tensors.floats("relay.slots").reshape(config.block_size, -1)
        self._embed_proj = backbone.packer.module("relay.embed_proj")
        self._embeddings = buffer(config.target_hidden_size)
        self._outputs = buffer(len(self._vocabulary)), buffer(config.target_hidden_size)

        self._context, self._block, self._first, self._later = (runtime.program() for _ in range(4))
        backbone.record_fusing(self._context)
        self._record_embedding(self._context, x.residual, Epilogue.ADD)
        backbone.record_caching(self._context)
        backbone.record_layers(self._block)
        self._record_relay(self._later)
        heads = [
            pack(runtime, Weight.of(matrix), backbone.format)
            for matrix in (self._folded_head(), self._head_proj)
        ]
        for program in (self._first, self._later):
            backbone.record_norm(program, "norm")
            for head, out in zip(heads, self._outputs, strict=True):
                program.linear(x.normed, [head], out)

    def _new_cache(self) -> KVCache:
        return self._backbone.new_cache()

    def _read(self, cache: KVCache, chunks: Sequence[Floats], following: Ints) -> Floats:
        features = np.concatenate(chunks) if len(chunks) != 1 else chunks[0]
        for start in range(0, len(features), MAX_ROWS):
            self._embed(following[start : start + MAX_ROWS])
            self._backbone.run_context(self._context, cache, features[start : start + MAX_ROWS])
        newest: Floats = self._x.normed[(len(features) - 1) % MAX_ROWS].copy()
        return newest

    def _blocks(self, contexts: Sequence[RelayContext[KVCache]]) -> list[list[Floats]]:
        size, blocks = len(self._slots), list[list[Floats]]()
        for start in range(0, len(contexts), count := MAX_ROWS // size):
            some = contexts[start : start + count]
            rows = self._x.residual[: len(some) * size]
            rows[:] = np.concatenate([context.newest + self._slots for context in some])
            self._backbone.run_blocks(self._block, [context.cache for context in some], size)
            blocks += map(list, rows.copy().reshape(len(some), size, -1))
        return blocks

    def _step(self, slot: Floats, token: int, previous: Floats | None) -> Scored:
        x, (logits, widened) = self._x, self._outputs
        x.residual[0] = slot
        if previous is not None:
            x.filtered[0] = previous
            self._embed(np.array([token]))
        (self._first if previous is None else self._later).run(1, [])
        find_largest(logits[0], places := np.empty(self._top_k, np.int64))
        return Scored(x.residual[0].copy(), places, logits[0, places], widened[0].copy())

    def _embed(self, tokens: Ints) -> None:
        rows = to_float32(self._target.embedding_rows(tokens))
        np.subtract(rows, self._center, out=self._embeddings[: len(tokens)])

    def _record_embedding(self, program: Program, out: Floats, epilogue: Epilogue) -> None:
        normed = self._x.scratch("embeddings", len(self._center))
        program.norm(self._embeddings, np.ones_like(self._center), 1e-12, normed)
        program.linear(normed, [self._embed_proj], out, epilogue)

    def _record_relay(self, program: Program) -> None:
        """The slot is in `x.residual`, and the state that guessed the token in `x.filtered`."""
        x, decoder, module = self._x, self._config.decoder, self._backbone.packer.module
        joined, gated = buffer(3 * decoder.hidden_size), buffer(self._config.relay_size)
        slot, token, previous = np.hsplit(joined, 3)
        ones = np.ones(decoder.hidden_size, np.float32)
        program.norm(x.residual, ones, decoder.eps, slot)
        self._record_embedding(program, token, Epilogue.STORE)
        program.norm(x.filtered, ones, decoder.eps, previous)
        gate_and_up = [module("relay.gate_proj"), module("relay.up_proj")]
        program.linear(joined, gate_and_up, gated, Epilogue.SWIGLU)
        program.linear(gated, [module("relay.down_proj")], x.residual, Epilogue.ADD)

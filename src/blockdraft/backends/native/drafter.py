"""The DFlash drafter on the native kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from blockdraft._kernels import Program, find_largest
from blockdraft.arrays import Floats, to_float32
from blockdraft.backends.native.cache import KVCache
from blockdraft.backends.native.decoder import Activations, DecoderLayer, buffer
from blockdraft.backends.native.linear import Linear
from blockdraft.backends.native.runtime import MAX_ROWS
from blockdraft.backends.native.target import NativeTarget
from blockdraft.backends.native.weights import Weights
from blockdraft.drafters.checkpoint import OWN_EMBEDDING, OWN_HEAD, DrafterCheckpoint
from blockdraft.drafters.selector import PROJECTION, BlockDraft, Selector, Slot
from blockdraft.engine.protocols import Tokens

_LIKELY_DEPTH = 4  # On a CPU, a tree seldom goes deeper.


class NativeDrafter:
    """With `paper`: the whole vocabulary, no window but the checkpoint's, and no quantisation."""

    def __init__(
        self, checkpoint: DrafterCheckpoint, target: NativeTarget, *, paper: bool = False
    ) -> None:
        self._checkpoint, self._target = checkpoint, target
        self._config = config = checkpoint.config
        self.taps = config.taps
        self._eager_depth = config.block_size if paper else _LIKELY_DEPTH
        self._windows = config.windows(paper=paper)
        self.window = max(self._windows) if all(self._windows) else None
        # Quantising the drafter cannot change the text, and halves what a draft reads.
        runtime = target.runtime.quantizing(not paper)
        self._weights = Weights(runtime, checkpoint.tensors)
        self._layers = runtime.load_all(
            partial(DecoderLayer, config.decoder, self._weights, "", index)
            for index in range(config.decoder.layers)
        )

        self._selector = Selector(checkpoint, target, paper=paper)
        vocabulary, head = self._selector.vocabulary, target.head.linear
        if OWN_HEAD in checkpoint.tensors:
            head = self._weights.linear("lm_head")
        elif len(vocabulary) < target.vocab_size:
            head = Linear.of(runtime, target.head_rows(vocabulary))
        own_embedding = OWN_EMBEDDING in checkpoint.tensors
        self._embedding = checkpoint.tensors[OWN_EMBEDDING] if own_embedding else None
        self._mask = self._embed([config.mask_token])

        self._x = Activations(config.decoder)
        self._features = buffer(len(self.taps) * config.decoder.hidden_size)
        self._logits = buffer(len(vocabulary))
        self._projected = buffer(checkpoint.tensors.shapes.get(PROJECTION, (0,))[0])
        self._context_program = self._record_context()
        self._block_program = self._record_block()
        self._head_program = self._record_head(head)

    def new_context(self) -> KVCache:
        return KVCache(self._config.decoder)

    def extend(self, context: KVCache, chunks: Sequence[Floats]) -> None:
        features = np.concatenate(chunks) if len(chunks) != 1 else chunks[0]
        for start in range(0, len(features), MAX_ROWS):
            rows = min(MAX_ROWS, len(features) - start)
            self._features[:rows] = features[start : start + rows]
            self._x.set_positions(range(context.length, context.length + rows))
            self._context_program.run(rows, [context.segment(range(-1, rows - 1))])
            context.commit(range(rows))

    def draft(self, contexts: Sequence[KVCache], texts: Sequence[Tokens]) -> list[BlockDraft]:
        anchors = [text[-1] for text in texts]
        count = MAX_ROWS // self._config.block_size
        drafts = []
        for start in range(0, len(anchors), count):
            drafts += self._draft(contexts[start : start + count], anchors[start : start + count])
        return drafts

    def _draft(self, contexts: Sequence[KVCache], anchors: Sequence[int]) -> list[BlockDraft]:
        x, count, size = self._x, len(anchors), self._config.block_size
        x.residual[: count * size] = self._mask
        x.residual[: count * size : size] = self._embed(anchors)
        x.set_positions([context.length + slot for context in contexts for slot in range(size)])
        segments = [context.segment(range(-1, size - 1)) for context in contexts]
        self._block_program.run(count * size, segments)

        depth = self._config.guesses
        states = x.normed[: count * size].reshape(count, size, -1)[:, -depth:].copy()
        near = min(depth, self._eager_depth)
        logits, projected = self._score(states[:, :near].reshape(count * near, -1))
        logits, projected = (
            logits.reshape(count, near, -1),
            projected.reshape(count, near, self._projected.shape[1]),
        )
        return [
            BlockDraft(self._selector, depth, self._scorer(states[i], logits[i], projected[i]))
            for i in range(count)
        ]

    def _scorer(self, states: Floats, logits: Floats, projected: Floats) -> Callable[[int], Slot]:
        """The slots past those given go through the head only if a tree reaches them."""
        scores = list(zip(logits, projected, strict=True))

        def slot(index: int) -> Slot:
            if index >= len(scores):
                scores.extend(zip(*self._score(states[len(scores) :]), strict=True))
            row, projection = scores[index]
            find_largest(row, places := np.empty(self._selector.top_k, np.int64))
            return Slot(places, row[places], projection)

        return slot

    def _score(self, states: Floats) -> tuple[Floats, Floats]:
        rows = len(states)
        self._x.filtered[:rows] = states
        self._head_program.run(rows, [])
        return self._logits[:rows].copy(), self._projected[:rows].copy()

    def _embed(self, tokens: Sequence[int]) -> Floats:
        if self._embedding is None:
            rows = self._target.embedding_rows(np.array(tokens))
        else:
            rows = self._embedding.take(tokens, axis=0, mode="clip")
        return to_float32(rows) * np.float32(self._config.embedding_scale)

    def _record_norm(self, program: Program, name: str) -> None:
        weight = self._checkpoint.tensors.floats(f"{name}.weight")
        program.norm(self._x.residual, weight, self._config.decoder.eps, self._x.normed)

    def _record_context(self) -> Program:
        """Fuse the target's features, and give them to every layer as keys and values."""
        program, x = self._target.runtime.program(), self._x
        # Channels of the features differ a thousandfold in size, too much for a shared scale.
        fc = Weights(self._target.runtime.quantizing(False), self._checkpoint.tensors).linear("fc")
        fc.record(program, self._features, x.residual)
        self._record_norm(program, "hidden_norm")
        for index, layer in enumerate(self._layers):
            attention = f"layers.{index}.self_attn"
            projection = self._weights.linear(f"{attention}.k_proj", f"{attention}.v_proj")
            keys_and_values = x.qkv[:, : projection.outputs]
            projection.record(program, x.normed, keys_and_values)
            layer.record_caching(program, keys_and_values, x.angles)
        return program

    def _record_block(self) -> Program:
        program = self._target.runtime.program()
        for layer, window, causal in zip(
            self._layers, self._windows, self._config.causal, strict=True
        ):
            layer.record(program, self._x, window=window, causal=causal)
        self._record_norm(program, "norm")
        return program

    def _record_head(self, head: Linear) -> Program:
        program = self._target.runtime.program()
        head.record(program, self._x.filtered, self._logits)
        if PROJECTION in self._checkpoint.tensors:
            projection = self._weights.linear(PROJECTION.removesuffix(".weight"))
            projection.record(program, self._x.filtered, self._projected)
        return program

"""The DFlash drafter on the native kernels."""

from collections.abc import Callable, Sequence

import numpy as np

from blockdraft._kernels import PackedMatrix, Program, find_largest
from blockdraft.arrays import Floats, to_float32
from blockdraft.backends.native.activations import buffer
from blockdraft.backends.native.backbone import Backbone
from blockdraft.backends.native.cache import KVCache
from blockdraft.backends.native.packing import pack
from blockdraft.backends.native.runtime import MAX_ROWS
from blockdraft.backends.native.target import NativeTarget
from blockdraft.drafters.checkpoint import OWN_EMBEDDING, OWN_HEAD, DrafterCheckpoint
from blockdraft.drafters.selector import PROJECTION, BlockDraft, Selector, Slot
from blockdraft.engine.protocols import Tokens
from blockdraft.formats.weights import Weight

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
        windows = config.windows(paper=paper)
        self.window = max(windows) if all(windows) else None
        self._backbone = backbone = Backbone(checkpoint, runtime := target.runtime, paper=paper)

        self._selector = Selector(checkpoint, target, paper=paper)
        vocabulary, head = self._selector.vocabulary, target.head.matrix
        if OWN_HEAD in checkpoint.tensors:
            head = self._backbone.packer.module("lm_head")
        elif len(vocabulary) < target.vocab_size:
            head = pack(runtime, Weight.of(target.head_rows(vocabulary)), backbone.format)
        own_embedding = OWN_EMBEDDING in checkpoint.tensors
        self._embedding = checkpoint.tensors[OWN_EMBEDDING] if own_embedding else None
        self._mask = self._embed([config.mask_token])

        self._x = backbone.x
        self._logits = buffer(len(vocabulary))
        self._projected = buffer(checkpoint.tensors.shapes.get(PROJECTION, (0,))[0])
        self._context_program, self._block_program = runtime.program(), runtime.program()
        backbone.record_fusing(self._context_program)
        backbone.record_caching(self._context_program)
        backbone.record_layers(self._block_program)
        backbone.record_norm(self._block_program, "norm")
        self._head_program = self._record_head(head)

    def new_context(self) -> KVCache:
        return self._backbone.new_cache()

    def extend(self, context: KVCache, chunks: Sequence[Floats]) -> None:
        features = np.concatenate(chunks) if len(chunks) != 1 else chunks[0]
        for start in range(0, len(features), MAX_ROWS):
            chunk = features[start : start + MAX_ROWS]
            self._backbone.run_context(self._context_program, context, chunk)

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
        self._backbone.run_blocks(self._block_program, contexts)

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

    def _record_head(self, head: PackedMatrix) -> Program:
        program = self._target.runtime.program()
        program.linear(self._x.filtered, [head], self._logits)
        if PROJECTION in self._checkpoint.tensors:
            projection = self._backbone.packer.module(PROJECTION.removesuffix(".weight"))
            program.linear(self._x.filtered, [projection], self._projected)
        return program

"""The DFlash drafter on the native kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from blockdraft._kernels import PackedMatrix, Program, find_largest
from blockdraft.arrays import Floats, to_float32
from blockdraft.backends.native.activations import Activations, buffer
from blockdraft.backends.native.cache import CacheLayout, KVCache
from blockdraft.backends.native.layers import ConvolvedResidual, DecoderLayer
from blockdraft.backends.native.packing import Packer, pack
from blockdraft.backends.native.runtime import MAX_ROWS
from blockdraft.backends.native.target import NativeTarget
from blockdraft.drafters.checkpoint import OWN_EMBEDDING, OWN_HEAD, DrafterCheckpoint
from blockdraft.drafters.selector import PROJECTION, BlockDraft, Selector, Slot
from blockdraft.engine.protocols import Tokens
from blockdraft.formats.weights import Weight
from blockdraft.models.spec import Layer

FORMAT = "int8"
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
        runtime, fitted = target.runtime, None if paper else FORMAT
        self._packer = Packer(runtime, checkpoint.tensors, fitted)
        specs = [config.decoder.layer_spec(*pair) for pair in enumerate(self._windows)]
        self._layout = CacheLayout(spec.mixer.body for spec in specs)
        self._layers = runtime.load_all(
            partial(self._load_layer, index, spec) for index, spec in enumerate(specs)
        )

        self._selector = Selector(checkpoint, target, paper=paper)
        vocabulary, head = self._selector.vocabulary, target.head.matrix
        if OWN_HEAD in checkpoint.tensors:
            head = self._packer.module("lm_head")
        elif len(vocabulary) < target.vocab_size:
            head = pack(runtime, Weight.of(target.head_rows(vocabulary)), fitted)
        own_embedding = OWN_EMBEDDING in checkpoint.tensors
        self._embedding = checkpoint.tensors[OWN_EMBEDDING] if own_embedding else None
        self._mask = self._embed([config.mask_token])

        self._x = Activations(config.decoder.hidden_size)
        self._features = buffer(len(self.taps) * config.decoder.hidden_size)
        self._logits = buffer(len(vocabulary))
        self._projected = buffer(checkpoint.tensors.shapes.get(PROJECTION, (0,))[0])
        self._context_program = self._record_context()
        self._block_program = self._record_block()
        self._head_program = self._record_head(head)

    def new_context(self) -> KVCache:
        return KVCache(self._layout)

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

    def _load_layer(self, index: int, spec: Layer) -> DecoderLayer:
        packer = self._packer
        layer = DecoderLayer(spec, packer, self._layout.places[index])
        if self._config.convolution:
            module = partial(self._config.decoder.module, index)
            layer.mixer.residual = ConvolvedResidual(spec.mixer, packer, module("attention_conv"))
            layer.feed_forward.residual = ConvolvedResidual(
                spec.feed_forward, packer, module("mlp_conv")
            )
        return layer

    def _record_norm(self, program: Program, name: str) -> None:
        weight = self._checkpoint.tensors.floats(f"{name}.weight")
        program.norm(self._x.residual, weight, self._config.decoder.eps, self._x.normed)

    def _record_context(self) -> Program:
        """Fuse the target's features, and give them to every layer as keys and values."""
        program, x = self._target.runtime.program(), self._x
        # Channels of the features differ a thousandfold in size, too much for a shared scale.
        fc = Packer(self._target.runtime, self._checkpoint.tensors).module("fc")
        program.linear(self._features, [fc], x.residual)
        self._record_norm(program, "hidden_norm")
        for layer in self._layers:
            layer.mixer.record_context(program, x, x.normed)
        return program

    def _record_block(self) -> Program:
        program = self._target.runtime.program()
        for layer, causal in zip(self._layers, self._config.causal, strict=True):
            layer.record(program, self._x, causal=causal)
        self._record_norm(program, "norm")
        return program

    def _record_head(self, head: PackedMatrix) -> Program:
        program = self._target.runtime.program()
        program.linear(self._x.filtered, [head], self._logits)
        if PROJECTION in self._checkpoint.tensors:
            projection = self._packer.module(PROJECTION.removesuffix(".weight"))
            program.linear(self._x.filtered, [projection], self._projected)
        return program

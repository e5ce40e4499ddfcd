"""EAGLE-3, the paper's rival, on our trainer, kernels and trees.

One layer reads a token's embedding beside the state before it, and writes the next state. For
committed tokens that state is fused from the target's taps; for guesses it is the layer's own.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

from blockdraft._kernels import find_largest
from blockdraft.arrays import to_float32
from blockdraft.backends.native.activations import Activations, buffer
from blockdraft.backends.native.cache import CacheLayout, KVCache
from blockdraft.backends.native.layers import DecoderLayer
from blockdraft.backends.native.layers.residual import Residual
from blockdraft.backends.native.packing import Packer, pack
from blockdraft.backends.native.runtime import MAX_ROWS
from blockdraft.backends.pytorch.linear import Linear
from blockdraft.backends.pytorch.model import rotate
from blockdraft.drafters.checkpoint import SIDE_FILE
from blockdraft.drafters.config import DrafterConfig
from blockdraft.formats.fields import Fields
from blockdraft.formats.safetensors import Tensors
from blockdraft.formats.weights import Weight
from blockdraft.training.hardware import bucketed
from blockdraft.training.model.initial import look_back, randomise
from blockdraft.training.model.student import Student

CANDIDATES, DEPTH = 32, 7


class EagleStudent(Student):
    """Trains unrolled for `block_size - 1` steps, each on the states of the steps before."""

    def __init__(self, config, *arguments):
        super().__init__(config, *arguments)
        attention = self.blocks[0].self_attn
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs, inputs = getattr(attention, name).weight.shape
            setattr(attention, name, Linear(2 * inputs, outputs, bias=False))

    @torch.no_grad()
    def initialise(self, examples):
        randomise(self)
        pairs = ((x.tokens[1:], self.fc(self.scaled_features(x))) for x in examples)
        mean = torch.cat([self._joined(*pair) for pair in pairs]).mean(dim=0)
        look_back(self.blocks[0].self_attn, mean, mean, self.angles(torch.tensor(-1)))

    def states(self, example, starts):
        layer, tokens = self.blocks[0], torch.from_numpy(example.tokens)
        attention, window = layer.self_attn, self.windows[0]
        rows = bucketed(torch.arange(max(1, int(starts.min()) - window + 1), int(starts.max()) + 1))
        fused = self.fc(self.scaled_features(example, rows - 1))
        context = attention.keys_and_values(self._joined(tokens[rows], fused), self.angles(rows))
        x, own, states = fused[starts - rows[0]], [], []
        for step, previous in enumerate(tokens[self._before(example, starts)].T):
            inputs, angles = self._joined(previous, x), self.angles(starts + step)
            own.append(attention.keys_and_values(inputs, angles))
            keys, values = (torch.stack(parts, dim=2) for parts in zip(*own, strict=True))
            q = attention.q_norm(attention.q_proj(inputs).unflatten(-1, (-1, attention.head_dim)))
            q = rotate(q, angles) * attention.head_dim**-0.5
            distance = starts[:, None] - rows
            hidden = (distance <= 0) | (distance + step >= window)
            far = torch.einsum("akd,ktd->kat", q, context[0]).masked_fill(hidden, -torch.inf)
            near = torch.einsum("akd,kasd->kas", q, keys)
            far, near = torch.cat([far, near], dim=-1).softmax(-1).split([len(rows), step + 1], -1)
            mixed = torch.einsum("kat,ktd->akd", far, context[1])
            mixed = mixed + torch.einsum("kas,kasd->akd", near, values)
            x = x + attention.o_proj(mixed.flatten(1))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
            states.append(x)
        return (self.norm(torch.stack(states, dim=1)),) * 2

    def _joined(self, tokens, states):
        embeddings = self.blocks[0].input_layernorm(self.embed(tokens))
        return torch.cat([embeddings, self.hidden_norm(states)], dim=-1)


class Joined(Residual):
    def __init__(self, branch, packer, config):
        super().__init__(branch, packer)
        tensors = packer.checkpoint
        self.embeddings, self._both = buffer(config.hidden_size), buffer(2 * config.hidden_size)
        self._norms = [
            tensors.floats(f"{x}.weight") for x in ("layers.0.input_layernorm", "hidden_norm")
        ]
        self._eps = config.eps

    def enter(self, program, x):
        halves = np.hsplit(self._both, 2)
        for part, norm, half in zip(
            (self.embeddings, x.residual), self._norms, halves, strict=True
        ):
            program.norm(part, norm, self._eps, half)
        return self._both


class EagleLayer(DecoderLayer):
    def __init__(self, config, packer):
        spec = config.layer_spec(0, config.windows[0])
        attention = spec.mixer.body
        wide = {x: replace(getattr(attention, x), inputs=2 * config.hidden_size) for x in "qkv"}
        mixer = replace(spec.mixer, body=replace(attention, **wide))
        self.layout = CacheLayout([attention])
        super().__init__(replace(spec, mixer=mixer), packer, self.layout.places[0])
        self.mixer.residual = Joined(mixer, packer, config)
        self.embeddings = self.mixer.residual.embeddings


@dataclass
class Context:
    cache: KVCache
    unread: list = field(default_factory=list)  # Features wait for the tokens that follow them.


class EagleDrafter:
    """A Drafter, quantised and trimmed as NativeDrafter is."""

    def __init__(self, folder, target, int8=True):
        config, tensors = DrafterConfig.read(Fields.read(folder / "config.json")), Tensors(folder)
        self._target = target
        self.taps, self.window = config.taps, config.decoder.windows[0]
        self._vocabulary = np.unique(Fields.read(folder / SIDE_FILE).integers("draft_vocabulary"))
        self._x = x = Activations(config.decoder.hidden_size)
        self._features = buffer(len(self.taps) * config.decoder.hidden_size)
        self._logits = buffer(len(self._vocabulary))

        runtime, fitted = target.runtime, "int8" if int8 else None
        self._fuse, self._step, self._head = (runtime.program() for _ in range(3))
        self._fuse.linear(self._features, [Packer(runtime, tensors).module("fc")], x.residual)
        self._layer = EagleLayer(config.decoder, Packer(runtime, tensors, fitted))
        self._layer.record(self._step, x)
        self._head.norm(x.residual, tensors.floats("norm.weight"), config.decoder.eps, x.normed)
        head = pack(runtime, Weight.of(target.head_rows(self._vocabulary)), fitted)
        self._head.linear(x.normed, [head], self._logits)

    def new_context(self):
        return Context(KVCache(self._layer.layout))

    def extend(self, context, chunks):
        context.unread += chunks

    def draft(self, contexts, texts, depth=None):
        return [self._draft(*pair) for pair in zip(contexts, texts, strict=True)]

    def advance(self, cache, tokens, states=None):
        """The state after a chain of tokens, given the state before each."""
        rows = len(tokens)
        if states is not None:
            self._x.residual[:rows] = states
        self._layer.embeddings[:rows] = to_float32(self._target.embedding_rows(np.array(tokens)))
        self._x.set_positions(range(cache.length, cache.length + rows))
        self._step.run(rows, [cache.segment(range(-1, rows - 1))])
        return self._x.residual[rows - 1].copy()

    def shortlist(self, state):
        self._x.residual[0] = state
        self._head.run(1, [])
        find_largest(self._logits[0], places := np.empty(CANDIDATES, np.int64))
        return self._vocabulary[places], self._logits[0, places]

    def _draft(self, context, text):
        features, context.unread = np.concatenate(context.unread), []
        tokens = text[-len(features) :]
        for start in range(0, len(features), MAX_ROWS):
            chunk = tokens[start : start + MAX_ROWS]
            self._features[: len(chunk)] = features[start : start + MAX_ROWS]
            self._fuse.run(len(chunk), [])
            state = self.advance(context.cache, chunk)
            context.cache.commit(range(len(chunk)))
        return EagleDraft(self, context.cache, {(text[-1],): state})


@dataclass
class EagleDraft:
    """A node costs a pass. Its ancestors run in it again, which reads no more weights."""

    drafter: EagleDrafter
    cache: KVCache
    states: dict  # By path.
    depth: int = DEPTH

    def candidates(self, path):
        if (path := tuple(path)) not in self.states:
            before = [self.states[path[:end]] for end in range(1, len(path))]
            self.states[path] = self.drafter.advance(self.cache, path[1:], before)
        return self.drafter.shortlist(self.states[path])

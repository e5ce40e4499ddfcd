"""Drafters with one of DFlash's ideas taken out."""

from unittest import mock

import torch

from blockdraft.backends.pytorch.model import Context
from blockdraft.training.data import batches
from blockdraft.training.hardware import bucketed
from blockdraft.training.model import student
from blockdraft.training.model.initial import look_back, randomise


class InputFusion(student.Student):
    """Features join the embeddings at the input, and the context runs through the layers."""

    feature_gain = 0.1  # About the size of an embedding's values.

    @torch.no_grad()
    def initialise(self, examples):
        randomise(self)
        first = self.blocks[0]
        inputs = torch.cat([self._inputs(x, torch.arange(1, len(x.tokens))) for x in examples])
        mask, context = map(first.input_layernorm, (self.embed(self.config.mask_token), inputs))
        look_back(first.self_attn, mask, context.mean(dim=0), self.angles(torch.tensor(-2)))

    def states(self, example, starts):
        first = max(1, int(starts.min()) - max(self.windows) + 1)
        rows = bucketed(torch.arange(first, int(starts.max()) + 1))
        x = self._inputs(example, rows)
        anchors, angles, contexts = x[starts - first], self.angles(rows), []
        for layer in self.blocks:
            context = Context(*layer.self_attn.keys_and_values(layer.input_layernorm(x), angles))
            contexts.append(context)
            if layer is not self.blocks[-1]:
                nothing, later = Context(*(part[:, :0] for part in context)), rows > rows[:, None]
                x = layer(x[None], angles[None], nothing, later[None])[0]
        mask = self.embed(self.config.mask_token)
        return (self.forward(contexts, anchors, mask, starts, first + len(rows)),) * 2

    def _inputs(self, example, rows):
        fused = self.hidden_norm(self.fc(self.scaled_features(example, rows - 1)))
        return self.embed(torch.from_numpy(example.tokens)[rows]) + self.feature_gain * fused


class NoFeatures(InputFusion):
    feature_gain = 0.0


def fixed_anchors(block_size):
    """Answers are cut into blocks once, and only those are trained on."""
    every = batches.anchor_positions
    return mock.patch.object(batches, "anchor_positions", lambda x: every(x)[::block_size])


def equal_weights():
    return mock.patch.object(student, "decay_weights", torch.ones_like)

"""The DFlash drafter as one PyTorch module, which both trains and decodes.

Attribute names are the checkpoint's. Shapes: A anchors, B slots in a block, T context tokens,
H hidden size, K key-value heads, G query heads for each of them, D head size.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from blockdraft.backends.pytorch.linear import Linear
from blockdraft.backends.pytorch.tensors import upload
from blockdraft.drafters.config import DrafterConfig
from blockdraft.drafters.decoder import DecoderConfig
from blockdraft.drafters.design import ConvolutionConfig


class Context(NamedTuple):
    """One layer's view of the target's features."""

    keys: Tensor  # [K, T, D]
    values: Tensor


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    (cos, sin), (a, b) = angles.unsqueeze(-2).chunk(2, dim=-1), x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        hidden, dim, bias = config.hidden_size, config.head_dim, config.attention_bias
        self.kv_heads, self.head_dim = config.kv_heads, dim
        self.q_proj = Linear(hidden, config.heads * dim, bias)
        self.k_proj = Linear(hidden, config.kv_heads * dim, bias)
        self.v_proj = (
            None if config.keys_are_values else Linear(hidden, config.kv_heads * dim, bias)
        )
        self.o_proj = Linear(config.heads * dim, hidden, bias)
        self.q_norm = nn.RMSNorm(dim, config.eps)
        self.k_norm = nn.RMSNorm(dim, config.eps)
        self.v_norm = nn.RMSNorm(dim, config.eps, False) if config.is_gemma else nn.Identity()
        self.scale = 1 if config.is_gemma else dim**-0.5

    def keys_and_values(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """[..., H] to two of [K, ..., D]. The context and the block share these weights."""
        keys = self.k_proj(x).unflatten(-1, (-1, self.head_dim))
        values = self.v_norm(self.v_proj(x).view_as(keys) if self.v_proj else keys)
        return rotate(self.k_norm(keys), angles).movedim(-2, 0), values.movedim(-2, 0)

    def forward(self, x: Tensor, angles: Tensor, context: Context, hidden: Tensor) -> Tensor:
        """`hidden` is [A, B, T + B]. Blocks never meet, so memory is linear in their number."""
        keys, values = self.keys_and_values(x, angles)
        q = rotate(self.q_norm(self.q_proj(x).unflatten(-1, (-1, self.head_dim))), angles)
        q = q.unflatten(-2, (self.kv_heads, -1)) * self.scale
        far = torch.einsum("abkgd,ktd->kabgt", q, context.keys)
        near = torch.einsum("abkgd,kacd->kabgc", q, keys)
        weights = torch.cat([far, near], dim=-1).masked_fill(hidden[:, :, None], -torch.inf)
        far, near = weights.softmax(dim=-1).split([far.shape[-1], near.shape[-1]], dim=-1)
        mixed = torch.einsum("kabgt,ktd->abkgd", far, context.values)
        mixed = mixed + torch.einsum("kabgc,kacd->abkgd", near, values)
        return self.o_proj.forward(mixed.flatten(2))


class MLP(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.mlp_size, bias=False)
        self.up_proj = Linear(config.hidden_size, config.mlp_size, bias=False)
        self.down_proj = Linear(config.mlp_size, config.hidden_size, bias=False)
        self.activation = nn.GELU("tanh") if config.is_gemma else nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj.forward(self.activation(self.gate_proj(x)) * self.up_proj(x))


class Convolved(nn.Module):
    """Runs a sublayer between DFlash 2's two causal convolutions along the block."""

    def __init__(self, hidden: int, config: ConvolutionConfig) -> None:
        super().__init__()
        self.group = config.group
        self.base_kernel = nn.Parameter(torch.zeros(2, config.taps, hidden))
        self.kernel_projection = Linear(hidden, self.base_kernel.numel() // self.group, bias=False)

    def forward(self, sublayer: nn.Module, x: Tensor, *arguments: object) -> Tensor:
        deltas = self.kernel_projection(x).unflatten(-1, (*self.base_kernel.shape[:2], -1))
        (base_in, base_out), (delta_in, delta_out) = self.base_kernel, deltas.unbind(2)
        x = sublayer(self._filter(x, base_in, delta_in), *arguments)
        return self._filter(x, base_out, delta_out)

    def _filter(self, x: Tensor, base: Tensor, delta: Tensor) -> Tensor:
        x = x.unflatten(-1, (-1, self.group))
        taps = zip(base.unflatten(-1, (-1, self.group)), delta[..., None].unbind(2), strict=True)
        kernels = [fixed + dynamic for fixed, dynamic in taps]
        y: Tensor = kernels[0] * x
        for kernel in kernels[1:]:
            x = functional.pad(x, (0, 0, 0, 0, 1, -1))  # One slot later.
            y = y + kernel * x
        return y.flatten(-2)


class Direct(nn.Module):
    """Runs a sublayer as it is."""

    def forward(self, sublayer: nn.Module, *arguments: object) -> Tensor:
        output: Tensor = sublayer(*arguments)
        return output


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        decoder, extra = config.decoder, config.convolution
        self.input_layernorm = nn.RMSNorm(decoder.hidden_size, decoder.eps)
        self.self_attn = Attention(decoder)
        self.post_attention_layernorm = nn.RMSNorm(decoder.hidden_size, decoder.eps)
        self.mlp = MLP(decoder)
        self.attention_conv = Convolved(decoder.hidden_size, extra) if extra else Direct()
        self.mlp_conv = Convolved(decoder.hidden_size, extra) if extra else Direct()

    def forward(self, x: Tensor, angles: Tensor, context: Context, hidden: Tensor) -> Tensor:
        normed = self.input_layernorm(x)
        x = x + self.attention_conv.forward(self.self_attn, normed, angles, context, hidden)
        return x + self.mlp_conv.forward(self.mlp, self.post_attention_layernorm(x))


class GemmaLayer(Layer):
    """It also norms what each sublayer gives, and scales its own output."""

    def __init__(self, config: DrafterConfig) -> None:
        super().__init__(config)
        hidden, eps = config.decoder.hidden_size, config.decoder.eps
        self.pre_feedforward_layernorm = nn.RMSNorm(hidden, eps)
        self.post_feedforward_layernorm = nn.RMSNorm(hidden, eps)
        self.layer_scalar = nn.Buffer(torch.ones(1))

    def forward(self, x: Tensor, angles: Tensor, context: Context, hidden: Tensor) -> Tensor:
        mixed = self.self_attn(self.input_layernorm(x), angles, context, hidden)
        x = x + self.post_attention_layernorm(mixed)
        x = x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return torch.mul(x, self.layer_scalar)


class DrafterModel(nn.Module):
    """The backbone: from features and a block's embeddings to the states that the head reads."""

    def __init__(self, config: DrafterConfig, windows: Sequence[int] | None = None) -> None:
        super().__init__()
        self.config = config
        self.windows = windows or config.decoder.windows
        hidden, eps = config.decoder.hidden_size, config.decoder.eps
        self.fc = Linear(len(config.taps) * config.target_hidden_size, hidden, bias=False)
        self.hidden_norm = nn.RMSNorm(hidden, eps)
        kind = GemmaLayer if config.decoder.is_gemma else Layer
        self.blocks = [kind(config) for _ in range(config.decoder.layers)]
        self.layers = nn.ModuleList(self.blocks)
        self.norm = nn.RMSNorm(hidden, eps)

    def angles(self, positions: Tensor) -> Tensor:
        angles = self.config.decoder.rotary.angles(np.asarray(positions))
        return upload(angles, self.norm.weight.device).to(self.norm.weight.dtype)

    def fuse(self, features: Tensor, tokens: Tensor | float = 0) -> Tensor:
        """Rows of context, [T, H]. A relay drafter adds the embedded token after each."""
        return self.hidden_norm.forward(self.fc(features) + tokens)

    def contexts(self, fused: Tensor, start: int = 0) -> list[Context]:
        """Each layer's keys and values for rows of context from position `start` on."""
        angles = self.angles(torch.arange(start, start + len(fused)))
        return [Context(*layer.self_attn.keys_and_values(fused, angles)) for layer in self.blocks]

    def forward(
        self, contexts: Sequence[Context], anchors: Tensor, mask: Tensor, starts: Tensor, end: int
    ) -> Tensor:
        """[A, guesses, H], from the target's embeddings of the anchors, [A, H], and of the mask."""
        return self.for_head(self.run_layers(contexts, self.masked(anchors, mask), starts, end))

    def masked(self, anchors: Tensor, mask: Tensor) -> Tensor:
        """[A, B, H]: each anchor, and masks in the rest of its block."""
        masks = mask.expand(len(anchors), self.config.block_size - 1, -1)
        return torch.cat([anchors[:, None], masks], dim=1) * self.config.embedding_scale

    def for_head(self, x: Tensor) -> Tensor:
        return self.norm.forward(x[:, -self.config.guesses :])

    def run_layers(
        self, contexts: Sequence[Context], x: Tensor, starts: Tensor, end: int
    ) -> Tensor:
        """[A, B, H] to the same.

        `starts` [A], on the CPU, holds the anchors' positions; a block sees only the context
        before its own. The contexts stop just before position `end`.
        """

        def in_reach(context: Context, window: int) -> tuple[Context, Tensor]:
            begin = end - context.keys.shape[1]
            first = max(begin, int(starts.min()) - window + 1) if window else begin
            reached = Context(*(part[:, first - begin :] for part in context))
            return reached, torch.arange(first, end)

        positions = starts[:, None] + torch.arange(x.shape[1])
        placed = map(in_reach, contexts, self.windows)
        return self.run_at(placed, x, positions, self.angles(positions))

    def run_at(
        self,
        contexts: Iterable[tuple[Context, Tensor]],
        x: Tensor,
        positions: Tensor,
        angles: Tensor,
    ) -> Tensor:
        """The layers, for blocks at `positions`. Each context comes with its rows' positions."""
        for layer, (context, seen), window, causal in zip(
            self.blocks, contexts, self.windows, self.config.causal, strict=True
        ):
            hidden = _hidden_from(positions, seen, window, causal)
            x = layer(x, angles, context, upload(hidden, x.device))
        return x


def _hidden_from(positions: Tensor, seen: Tensor, window: int, causal: bool) -> Tensor:
    """[A, B, T + B]: true where a slot may not see a context token, or a slot of its block."""
    earlier = seen.expand(len(positions), -1)
    distance = positions[:, :, None] - torch.cat([earlier, positions], dim=1)[:, None, :]
    future = functional.pad(earlier >= positions[:, :1], (0, positions.shape[1]))
    hidden = future[:, None, :].expand_as(distance)
    if window:
        hidden = hidden | (distance.abs() >= window)
    return hidden | (distance < 0) if causal else hidden

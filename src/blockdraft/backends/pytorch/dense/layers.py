"""The decoder's layers around attention.

The weights are the transformers model's own modules, adapters and quantisation included.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# From a layer's number, its queries, and its keys and values, to [rows, heads * head_dim].
Attend = Callable[[int, Tensor, Tensor], Tensor]


class Rows(NamedTuple):
    """What the fixed step knows of each row."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # In the cache.
    windows: Tensor  # The slots of its last positions, which are negative before the text's start.


class Layers:
    def __init__(self, decoder: Any, compiled: Callable[[Any], Any] = lambda part: part) -> None:
        """All layers share what `compiled` makes of their two parts."""
        self._decoder = decoder
        self._project, self._finish = compiled(_project), compiled(_finish)

    def __call__(self, tokens: Tensor, positions: Tensor, attend: Attend) -> list[Tensor]:
        """Each layer's output. The last one's is normed."""
        x, outputs = self._decoder.embed_tokens(tokens), []
        cos, sin = (angle[0, :, None] for angle in self._decoder.rotary_emb(x, positions[None]))
        for index, layer in enumerate(self._decoder.layers):
            x = self._finish(layer, x, attend(index, *self._project(layer, x, cos, sin)))
            outputs.append(x)
        return [*outputs[:-1], self._decoder.norm(x)]


def _project(layer: Any, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Queries [heads, rows, head_dim], and keys and values [2, kv_heads, rows, head_dim]."""
    attention, x = layer.self_attn, layer.input_layernorm(x)
    q, k, v = (
        projection(x).unflatten(-1, (-1, attention.head_dim))
        for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    if hasattr(attention, "q_norm"):
        q, k = attention.q_norm(q), attention.k_norm(k)
    if getattr(attention, "use_rope", True):
        both = torch.cat([q, k], dim=1)
        a, b = both.chunk(2, dim=-1)
        both = both * cos + torch.cat([-b, a], dim=-1) * sin
        q, k = both[:, : q.shape[1]], both[:, q.shape[1] :]
    return q.transpose(0, 1), torch.stack([k, v]).transpose(1, 2)


def _finish(layer: Any, x: Tensor, mixed: Tensor) -> Tensor:
    x = x + layer.self_attn.o_proj(mixed)
    output: Tensor = x + layer.mlp(layer.post_attention_layernorm(x))
    return output


def features_of(outputs: list[Tensor], taps: tuple[int, ...]) -> Tensor:
    return torch.cat([outputs[tap] for tap in taps], dim=-1) if taps else outputs[0][:, :0]

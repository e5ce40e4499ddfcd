"""The fixed step's layers on a GPU, with a few Triton kernels in place of PyTorch's dozens.

Even in a graph, each kernel takes microseconds, and together those take as long as the weights do.
"""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from blockdraft.backends.pytorch.dense import kernels
from blockdraft.backends.pytorch.dense.layers import Rows

_MOST_PARTS = 32  # Of a text, for attention to work on side by side.
_QUERY_TILE = 64


def run_layers(decoder: Any, rows: Rows, cache: Tensor, span: int) -> list[Tensor]:
    """Each layer's output. The last one's is normed."""
    x, layers, outputs = decoder.embed_tokens(rows.tokens), list(decoder.layers), []
    cos, sin = (angle.contiguous() for angle in decoder.rotary_emb(x, rows.positions[None]))
    normed = layers[0].input_layernorm(x)
    next_norms = [*(layer.input_layernorm for layer in layers[1:]), decoder.norm]
    with torch.cuda.device_of(x):
        for layer, own, next_norm in zip(layers, cache, next_norms, strict=True):
            queries = _project(layer.self_attn, normed, cos, sin, rows, own)
            mixed = layer.self_attn.o_proj(_attend(queries, rows, own, span))
            x, normed = _add_and_norm(x, mixed, layer.post_attention_layernorm)
            x, normed = _add_and_norm(x, layer.mlp(normed), next_norm)
            outputs.append(x)
    return [*outputs[:-1], normed]


def _add_and_norm(x: Tensor, delta: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    total, normed = torch.empty_like(x), torch.empty_like(x)
    kernels.add_and_norm[(len(x),)](
        x, delta, norm.weight, total, normed, norm.variance_epsilon, *_sizes(x), num_warps=16
    )
    return total, normed


def _project(
    attention: Any, x: Tensor, cos: Tensor, sin: Tensor, rows: Rows, cache: Tensor
) -> Tensor:
    """The queries. Keys and values go to the rows' slots in the layer's cache."""
    q, k, v = attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)
    _, kv_heads, capacity, dim = cache.shape
    queries: Tensor = torch.empty_like(q).unflatten(1, (-1, dim))
    heads, has_norms = queries.shape[1], hasattr(attention, "q_norm")
    norms = (attention.q_norm.weight, attention.k_norm.weight) if has_norms else (None, None)
    angles = (cos, sin) if getattr(attention, "use_rope", True) else (None, None)
    kernels.rotate_and_store[len(x), heads + kv_heads](
        q, k, v, *norms, *angles, rows.slots, queries, *cache, capacity,
        attention.config.rms_norm_eps, heads, kv_heads, *_sizes(queries), num_warps=1,
    )  # fmt: skip
    return queries


def _attend(queries: Tensor, rows: Rows, cache: Tensor, span: int) -> Tensor:
    (count, heads, _), (_, kv_heads, capacity, _) = queries.shape, cache.shape
    group, window = heads // kv_heads, rows.windows.shape[1]
    chunk = window * cdiv(span // window, _MOST_PARTS - 1)
    parts = 1 + cdiv(span - window, chunk)
    means = queries.new_empty(parts, *queries.shape, dtype=torch.float32)
    log_totals, mixed = means.new_empty(parts, count, heads), torch.empty_like(queries)
    kernels.attend_in_parts[kv_heads, cdiv(count * group, _QUERY_TILE), count + parts - 1](
        queries, *cache, rows.positions, rows.windows, means, log_totals, capacity, chunk,
        count, window, _QUERY_TILE, heads, group, *_sizes(queries), num_stages=2,
    )  # fmt: skip
    kernels.join_parts[(count * heads,)](
        means, log_totals, mixed, parts, _MOST_PARTS, *_sizes(queries)
    )
    return mixed.flatten(1)


def _sizes(x: Tensor) -> tuple[int, int]:
    """A kernel's `DIM` and `PADDED`. Triton multiplies no matrix narrower than 16."""
    return x.shape[-1], max(16, next_power_of_2(x.shape[-1]))

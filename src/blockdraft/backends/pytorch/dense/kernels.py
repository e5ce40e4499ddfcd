# Triton compiles by annotations, so only its own are used here.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Triton kernels for what a layer does between its matrix products. `fused.py` launches them.

Tensors are contiguous. Queries are [rows, heads, DIM], and a layer's keys and values are each
[kv_heads, capacity, DIM]. `PADDED` is a size rounded up to a power of two, as Triton needs.
"""

import triton
import triton.language as tl


@triton.jit
def add_and_norm(x, delta, weight, total, normed, eps, DIM: tl.constexpr, PADDED: tl.constexpr):
    """A program for each row."""
    dims = tl.arange(0, PADDED)
    at, inside = tl.program_id(0) * DIM + dims, dims < DIM
    value = (_floats(x + at, inside) + _floats(delta + at, inside)).to(total.dtype.element_ty)
    tl.store(total + at, value, inside)
    value = value.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / DIM + eps) * _floats(weight + dims, inside)
    tl.store(normed + at, value, inside)


@triton.jit
def rotate_and_store(
    q, k, v, q_norm, k_norm, cos, sin, slots, queries, keys, values, capacity, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """A program for each row and head: the queries' heads, and then the keys'."""
    row, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    inside = dims < DIM
    if head < HEADS:
        at = (row * HEADS + head) * DIM
        tl.store(queries + at + dims, _rotated(q + at, q_norm, cos, sin, eps, DIM, dims), inside)
    else:
        at = (row * KV_HEADS + head - HEADS) * DIM
        to = ((head - HEADS).to(tl.int64) * capacity + tl.load(slots + row)) * DIM + dims
        tl.store(keys + to, _rotated(k + at, k_norm, cos, sin, eps, DIM, dims), inside)
        tl.store(values + to, tl.load(v + at + dims, inside), inside)


@triton.jit
def _rotated(head, norm, cos, sin, eps, DIM: tl.constexpr, dims):
    """A model may lack the norm, and a layer the rotation."""
    partners, inside = (dims + DIM // 2) % DIM, dims < DIM
    x, y = _floats(head + dims, inside), _floats(head + partners, inside)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= scale * _floats(norm + dims, inside)
        y *= scale * _floats(norm + partners, inside)
    if cos is not None:
        at = tl.program_id(0) * DIM + dims
        y = tl.where(dims < DIM // 2, -y, y)
        x = x * _floats(cos + at, inside) + y * _floats(sin + at, inside)
    return x


@triton.jit(do_not_specialize=["chunk"])
def attend_in_parts(
    queries, keys, values, positions, windows, means, log_totals, capacity, chunk,
    ROWS: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """Attention over each part of the text alone, and the logarithm of that part's weight.

    Part 0 is a row's own window, and takes a program for each row. Each later part is a `chunk` of
    the earlier positions, which one program reads for all rows. A program serves a `TILE` of the
    queries that share a key-value head.
    """
    kv_head, program = tl.program_id(0), tl.program_id(2)
    tile, dims = tl.program_id(1) * TILE + tl.arange(0, TILE), tl.arange(0, PADDED)
    rows, exists, inside = tile % ROWS, tile // ROWS < GROUP, dims < DIM
    at = rows * HEADS + kv_head * GROUP + tile // ROWS
    q = tl.load(queries + at[:, None] * DIM + dims, exists[:, None] & inside, 0)
    columns = kv_head.to(tl.int64) * capacity * DIM + dims
    keys, values = keys + columns, values + columns

    # With a finite peak, a block in which a query sees nothing changes none of its bits.
    peak, total = tl.full([TILE], -1e30, tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, PADDED], tl.float32)
    if program < ROWS:
        exists &= rows == program
        window = tl.load(windows + program * WINDOW + tl.arange(0, WINDOW))
        peak, total, mixed = _absorb(
            q, keys, values, window, window >= 0, window[None] >= 0, peak, total, mixed, DIM
        )
    else:
        at += (program - ROWS + 1) * ROWS * HEADS
        last = (tl.load(positions + rows) - WINDOW).to(tl.int32)
        first, end = (program - ROWS) * chunk, tl.max(last) + 1
        for start in range(first, tl.minimum(first + chunk, end), WINDOW):
            slots = start + tl.arange(0, WINDOW)
            peak, total, mixed = _absorb(
                q, keys, values, slots, slots < end, slots <= last[:, None], peak, total, mixed, DIM
            )
    total = tl.where(total == 0, 1, total)  # A part that is not seen weighs exp(-1e30).
    tl.store(means + at[:, None] * DIM + dims, mixed / total[:, None], exists[:, None] & inside)
    tl.store(log_totals + at, peak + tl.log(total), exists)


@triton.jit
def _absorb(q, keys, values, slots, filled, visible, peak, total, mixed, DIM: tl.constexpr):
    """Add a block of slots to a running softmax."""
    at, present = slots[:, None] * DIM, filled[:, None] & (tl.arange(0, q.shape[1]) < DIM)
    k, v = tl.load(keys + at, present, 0), tl.load(values + at, present, 0)
    scores = tl.dot(q, k.T) * DIM**-0.5
    scores = tl.where(visible, scores, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fading[:, None])
    return higher, total * fading + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["count"])
def join_parts(
    means, log_totals, mixed, count, MOST: tl.constexpr, DIM: tl.constexpr, PADDED: tl.constexpr
):
    """A program for each query."""
    query, parts, dims = tl.program_id(0), tl.arange(0, MOST), tl.arange(0, PADDED)
    at, exists, inside = parts * tl.num_programs(0) + query, parts < count, dims < DIM
    weights = tl.load(log_totals + at, exists, -float("inf"))
    weights = tl.exp(weights - tl.max(weights))
    parts_means = tl.load(means + at[:, None] * DIM + dims, exists[:, None] & inside, 0)
    mean = tl.sum(parts_means * weights[:, None], 0) / tl.sum(weights)
    tl.store(mixed + query * DIM + dims, mean, inside)


@triton.jit
def _floats(pointers, inside):
    return tl.load(pointers, inside, 0).to(tl.float32)

// The operations that produce one row at a time: norm, gate, convolution and rotary embedding.
#pragma once

#include "simd/tile.h"

namespace blockdraft {
namespace {

template <bool kAdds = false>
void normalise(const float* x, const float* weight, float eps, Index width, float* out) {
  Floats squares{};
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    squares = multiply_add(load(x + i), load(x + i), squares);
  }
  float sum = sum_lanes(squares);
  for (; i < width; ++i) sum += x[i] * x[i];
  const float scale = 1.f / __builtin_sqrtf(sum / width + eps);
  for (i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i] + (kAdds ? out[i] : -0.f);
}

void norm(const Norm& op, Index row) {
  const auto run = op.epilogue == Epilogue::kAdd ? normalise<true> : normalise<false>;
  for (Index first = 0; first < op.x.width; first += op.size) {
    run(op.x[row] + first, op.weight, op.eps, op.size, op.out[row] + first);
  }
}

void gate(const Gating& op, Index row) {
  const auto apply = [&](Index first, Index count) __attribute__((always_inline)) {
    const auto read = [&](const float* values) __attribute__((always_inline)) {
      Floats v{};
      __builtin_memcpy(&v, values + first, count * sizeof(float));
      return v;
    };
    const Floats x = read(op.x[row]);
    const Floats gate = op.gate.width == 1 ? splat(*op.gate[row]) : read(op.gate[row]);
    Floats result = op.activation == Activation::kSigmoid ? gated(x, gate)
                    : op.activation == Activation::kSilu  ? x * silu(gate)
                    : op.activation == Activation::kGelu  ? x * gelu(gate)
                                                          : x * gate;
    if (op.epilogue == Epilogue::kAdd) result += read(op.out[row]);
    __builtin_memcpy(op.out[row] + first, &result, count * sizeof(float));
  };
  const Index whole = op.x.width / kLanes * kLanes;
  for (Index first = 0; first < whole; first += kLanes) apply(first, kLanes);
  if (whole < op.x.width) apply(whole, op.x.width - whole);
}

void convolve(const Convolution& op, const Sequence& sequence, Index index) {
  const Index row = sequence.first_row + index, width = op.x.width, groups = width / op.group;
  float* out = op.out[row];
  if (op.epilogue == Epilogue::kStore) __builtin_memset(out, 0, width * sizeof(float));
  for (Index tap = 0; tap < min(op.taps, index + 1); ++tap) {
    const float *x = op.x[row - tap], *base = op.base + tap * width;
    for (Index group = 0; group < groups; ++group) {
      const float delta = op.delta[row][tap * groups + group];
      for (Index c = group * op.group; c < (group + 1) * op.group; ++c) {
        out[c] += (base[c] + delta) * x[c];
      }
    }
  }
}

// Stores `count` floats in the cache's format, `stride` elements apart.
template <class Line>
BLOCKDRAFT_INLINE void scatter(const float* x, Index count, typename Line::Element* out,
                               Index stride) {
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto narrowed = Line::narrow(load(x + i));
    for (Index lane = 0; lane < kLanes; ++lane) out[(i + lane) * stride] = narrowed[lane];
  }
  for (; i < count; ++i) out[i * stride] = Line::narrow(splat(x[i]))[0];
}

bool all_finite(const float* x, Index count) {
  uint32_t faults = 0;
  for (Index i = 0; i < count; ++i) faults |= (load<uint32_t>(x + i) & 0x7f800000u) == 0x7f800000u;
  return !faults;
}

template <class Line>
void cache_row(const Rotation& op, const Sequence& sequence, Index head, Index index) {
  using Element = typename Line::Element;
  const Index slot = sequence.start + index, block = slot / kCacheBlock,
              offset = slot % kCacheBlock;
  const Index dim = op.head_dim;
  float* key = op.qkv[sequence.first_row + index] + (op.heads + head) * dim;
  float* value = key + op.kv_heads * dim;
  // Rows that must not see this one still add zero times its value, which has to be zero. So a
  // fault moves to the key, whose score they mask, and reaches only the rows that do see it.
  if (!all_finite(value, dim)) {
    __builtin_memset(value, 0, dim * sizeof(float));
    key[0] = __builtin_nanf("");
  }
  scatter<Line>(key, dim, op.keys<Element>(sequence, block, head) + offset, kCacheBlock);
  Element* values = op.values<Element>(sequence, block, head);
  for (Index c = 0; c < dim; c += kCacheBlock) {
    scatter<Line>(value + c, min(kCacheBlock, dim - c), values + Heads::value_place(offset, c), 1);
  }
}

void turn(const Rotation& op, Index row, Index head, const float* norm_weight) {
  const Index dim = op.head_dim, half = op.angles.width / 2;
  const float *cos = op.angles[row], *sin = cos + half;
  float* x = op.qkv[row] + head * dim;
  if (norm_weight) normalise(x, norm_weight, op.eps, dim, x);
  for (Index i = 0; i < half; ++i) {
    const float a = x[i], b = x[half + i];
    x[i] = a * cos[i] - b * sin[i];
    x[half + i] = b * cos[i] + a * sin[i];
  }
}

void rotate(const Rotation& op, const Sequence& sequence, Index kv_head, Range rows) {
  const auto cache = sequence.half ? cache_row<Float16> : cache_row<Float32>;
  const Range heads = Range{0, op.heads}.part(kv_head, op.kv_heads);
  for (Index index = rows.begin; index < rows.end; ++index) {
    const Index row = sequence.first_row + index;
    for (Index head = heads.begin; head < heads.end; ++head) turn(op, row, head, op.q_norm);
    if (op.query_scales.width) {
      const float scale = op.query_scales[row][0];
      for (Index i = heads.begin * op.head_dim; i < heads.end * op.head_dim; ++i) {
        op.qkv[row][i] *= scale;
      }
    }
    if (!op.caches) continue;
    turn(op, row, op.heads + kv_head, op.k_norm);
    cache(op, sequence, kv_head, index);
  }
}

}  // namespace
}  // namespace blockdraft

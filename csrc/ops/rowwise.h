// The operations that produce one row at a time: RMS norm, convolution and rotary embedding.
#pragma once

#include "simd/tile.h"

namespace blockdraft {
namespace {

void normalise(const float* x, const float* weight, float eps, Index width, float* out) {
  Floats squares{};
  Index i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    squares = multiply_add(load(x + i), load(x + i), squares);
  }
  float sum = sum_lanes(squares);
  for (; i < width; ++i) sum += x[i] * x[i];
  const float scale = 1.f / __builtin_sqrtf(sum / width + eps);
  for (i = 0; i < width; ++i) out[i] = x[i] * scale * weight[i];
}

void norm(const Norm& op, Range rows) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    normalise(op.x[row], op.weight, op.eps, op.x.width, op.out[row]);
  }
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

template <class Line>
void cache_row(const Rotation& op, const Sequence& sequence, Index head, Index index) {
  using Element = typename Line::Element;
  const Index slot = sequence.start + index, block = slot / kCacheBlock,
              offset = slot % kCacheBlock;
  const Index dim = op.head_dim;
  const float* key = op.qkv[sequence.first_row + index] + (op.heads + head) * dim;
  scatter<Line>(key, dim, op.keys<Element>(sequence, block, head) + offset, kCacheBlock);
  Element* values = op.values<Element>(sequence, block, head) + offset * op.padded_dim();
  scatter<Line>(key + op.kv_heads * dim, dim, values, 1);
}

void turn(const Rotation& op, Index row, Index head, const float* norm_weight) {
  const Index dim = op.head_dim, half = dim / 2;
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
  const auto cache = sequence.format == Format::kFloat16 ? cache_row<Float16> : cache_row<Float32>;
  const Range heads = Range{0, op.heads}.part(kv_head, op.kv_heads);
  for (Index index = rows.begin; index < rows.end; ++index) {
    const Index row = sequence.first_row + index;
    for (Index head = heads.begin; head < heads.end; ++head) turn(op, row, head, op.q_norm);
    turn(op, row, op.heads + kv_head, op.k_norm);
    cache(op, sequence, kv_head, index);
  }
}

}  // namespace
}  // namespace blockdraft

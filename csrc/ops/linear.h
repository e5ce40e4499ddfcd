// Linear layers over packed weights, with the residual sum or the SwiGLU gate fused in.
#pragma once

#include "quant/int8.h"
#include "simd/tile.h"

namespace blockdraft {
namespace {

// Rows multiplied per sweep of the weights: enough to hide memory, few enough to stay in L2.
constexpr Index kRowBatch = 8 * kTileRows;

// Writes one vector of results to `out[column...]`, as far as the row reaches.
BLOCKDRAFT_INLINE void emit(const Linear& op, float* out, Index column, Floats result) {
  const bool add = op.epilogue == Epilogue::kAdd;
  if (column + kLanes <= op.out.width) {
    store(out + column, add ? load(out + column) + result : result);
    return;
  }
  for (Index c = column; c < op.out.width; ++c) {
    out[c] = add ? out[c] + result[c - column] : result[c - column];
  }
}

// Another core last wrote many of these lines, and they are slow to come from there one by one.
template <class Inputs>
BLOCKDRAFT_INLINE void request_inputs(Inputs x, Index rows) {
  for (size_t offset = 0; offset < x.width * sizeof *x.data; offset += kCacheLine) {
    for (Index r = 0; r < rows; ++r) {
      __builtin_prefetch(reinterpret_cast<const char*>(x[r]) + offset, 0, 2);
    }
  }
}

BLOCKDRAFT_INLINE void request_outputs(const Linear& op, float* out, Index column) {
  const bool gated = op.epilogue == Epilogue::kSwiglu;
  __builtin_prefetch(out + (gated ? column / 2 : column), 1);
  if (!gated) __builtin_prefetch(out + min(column + kLanes, op.out.width), 1);
}

template <class Product>
void linear_batch(const Linear& op, typename Product::Inputs x, Range rows, Range panels) {
  using Element = typename Product::Element;
  const Index panel_bytes = Product::panel_bytes(x.width);
  const Index lead = rows.size() > Product::kMaxRows ? panel_bytes : kPrefetch;
  alignas(64) float buffer[kRowBatch * kPanel];
  const Rows sums{buffer, kPanel, kPanel};

  if (rows.size() <= kTileRows) request_inputs(x.from(rows.begin), rows.size());
  for (Index panel = panels.begin; panel < panels.end; ++panel) {
    const uintptr_t weights = reinterpret_cast<uintptr_t>(op.weight) + panel * panel_bytes;
    const Index column = panel * kPanel;
    for (Index r = 0; r < rows.size(); ++r) {
      request_outputs(op, op.out[rows.begin + r], column);
      store(sums[r], op.bias ? load(op.bias + column) : Floats{});
      store(sums[r] + kLanes, op.bias ? load(op.bias + column + kLanes) : Floats{});
    }
    multiply_panel<Product>(x.from(rows.begin), rows.size(),
                            reinterpret_cast<const Element*>(weights), 0, sums, weights + lead);
    for (Index r = 0; r < rows.size(); ++r) {
      float* out = op.out[rows.begin + r];
      const Floats low = load(sums[r]), high = load(sums[r] + kLanes);
      if (op.epilogue == Epilogue::kSwiglu) {
        emit(op, out, column / 2, silu(low) * high);
      } else {
        emit(op, out, column, low);
        emit(op, out, column + kLanes, high);
      }
    }
  }
}

template <class Product>
void linear(const Linear& op, typename Product::Inputs x, Index rows, Range panels) {
  const Index batches = ceil_div(rows, kRowBatch);
  for (Index batch = 0; batch < batches; ++batch) {
    linear_batch<Product>(op, x, Range{0, rows}.part(batch, batches), panels);
  }
}

void linear(const Linear& op, Index rows, Range panels) {
  switch (op.format) {
    case Format::kFloat32:
      return linear<Floating<Float32>>(op, op.x, rows, panels);
    case Format::kFloat16:
      return linear<Floating<Float16>>(op, op.x, rows, panels);
    case Format::kBfloat16:
      return linear<Floating<Bfloat16>>(op, op.x, rows, panels);
    case Format::kInt8:
      return linear<Int8>(op, op.quantized, rows, panels);
  }
}

}  // namespace
}  // namespace blockdraft

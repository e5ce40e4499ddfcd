// The matrix-multiplication tile: a few rows of activations times one panel of weights, held
// in registers. Linear layers, attention scores and attention outputs all run on it.
#pragma once

#include "simd/simd.h"

namespace blockdraft {
namespace {

// Memory to ask for while a tile computes, advancing `step` bytes with each request.
struct Lookahead {
  uintptr_t address;
  Index step;

  // A request may be made in parts, since a burst of prefetches holds up the loads behind it.
  template <Index kBytes>
  BLOCKDRAFT_INLINE void request(Index part = 0, Index parts = 1) {
    constexpr Index kLines = ceil_div(kBytes, kCacheLine);
    for (Index line = kLines * part / parts; line < kLines * (part + 1) / parts; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + line * kCacheLine));
    }
    if (part == parts - 1) address += step;
  }
};

// A line is one input's kPanel weights. `read` gives it as two vectors, and `place` says where in
// it an output lies. `widen` and `narrow` convert consecutive elements.
struct Float32 {
  using Element = float;
  static constexpr Index place(Index output) { return output; }
  static BLOCKDRAFT_INLINE void read(const Element* line, Floats& low, Floats& high) {
    low = widen(line), high = widen(line + kLanes);
  }
  static BLOCKDRAFT_INLINE Floats widen(const Element* some) { return load(some); }
  static BLOCKDRAFT_INLINE Floats narrow(Floats v) { return v; }
};

struct Float16 {
  using Element = uint16_t;
  static constexpr Index place(Index output) { return output; }
  static BLOCKDRAFT_INLINE void read(const Element* line, Floats& low, Floats& high) {
    low = widen(line), high = widen(line + kLanes);
  }
  static BLOCKDRAFT_INLINE Floats widen(const Element* some) {
    return widen_float16(load<Halves>(some));
  }
  static BLOCKDRAFT_INLINE Halves narrow(Floats v) { return narrow_float16(v); }
};

struct Bfloat16 {
  using Element = uint16_t;
  // The halves of a line alternate in runs of four, which is how vector units unpack them.
  static constexpr Index place(Index output) {
    return output % kLanes / 4 * 8 + output / kLanes * 4 + output % 4;
  }
  static BLOCKDRAFT_INLINE void read(const Element* line, Floats& low, Floats& high) {
    widen_bfloat16(line, low, high);
  }
  static BLOCKDRAFT_INLINE Floats widen(const Element* some) {
    return Floats(__builtin_convertvector(load<Halves>(some), Words) << 16);
  }
};

// A product in floating point. Lines of weights are kStride elements apart.
template <class Line, Index kStride = kPanel>
struct Floating {
  using Element = typename Line::Element;
  using Inputs = Matrix<const float>;
  static constexpr Index kMaxRows = kTileRows;

  // sums[r][c] += sum over k of x[r][k] * weights[k][c], adding in order of k.
  // The row loops must unroll fully, or the accumulators spill and speed falls threefold.
  template <Index kRows>
  static __attribute__((noinline)) void tile(Inputs x, const Element* weights, Rows sums,
                                             Lookahead ahead) {
    Floats low[kRows], high[kRows];
#pragma GCC unroll 16
    for (Index r = 0; r < kRows; ++r) {
      low[r] = load(sums[r]);
      high[r] = load(sums[r] + kLanes);
    }
    const auto add_line = [&](Index k) __attribute__((always_inline)) {
      Floats weight_low, weight_high;
      Line::read(weights + k * kStride, weight_low, weight_high);
#pragma GCC unroll 16
      for (Index r = 0; r < kRows; ++r) {
        const Floats activation = splat(x[r][k]);
        low[r] = multiply_add(activation, weight_low, low[r]);
        high[r] = multiply_add(activation, weight_high, high[r]);
        if (kRows == kMaxRows) pin(low[r], high[r]);
      }
    };
    Index k = 0;
    for (; k + 1 < x.width; k += 2) {
      ahead.request<kBytesPerRequest>();
      add_line(k);
      add_line(k + 1);
    }
    if (k < x.width) add_line(k);
#pragma GCC unroll 16
    for (Index r = 0; r < kRows; ++r) {
      store(sums[r], low[r]);
      store(sums[r] + kLanes, high[r]);
    }
  }

  static BLOCKDRAFT_INLINE Index requests(Index lines) { return lines / 2; }
  static constexpr Index kBytesPerRequest = 2 * kPanel * sizeof(Element);
};

template <class Product, Index kRows = Product::kMaxRows, class... Arguments>
BLOCKDRAFT_INLINE void dispatch_tile(Index rows, Arguments... arguments) {
  if (rows == kRows) {
    Product::template tile<kRows>(arguments...);
  } else if constexpr (kRows > 1) {
    dispatch_tile<Product, kRows - 1>(rows, arguments...);
  }
}

// A product for any number of rows, in tiles of nearly equal height. It prefetches as many
// bytes as the panel has, from `next` on, spread evenly over the tiles so that memory stays
// busy throughout.
template <class Product>
BLOCKDRAFT_INLINE void multiply_panel(typename Product::Inputs x, Index rows,
                                      const typename Product::Element* weights, Rows sums,
                                      uintptr_t next) {
  if (rows <= Product::kMaxRows) {  // The usual case needs none of the divisions below.
    const Lookahead ahead{next, Product::kBytesPerRequest};
    return dispatch_tile<Product>(rows, x, weights, sums, ahead);
  }
  const int tiles = ceil_div(rows, Product::kMaxRows);
  Lookahead ahead{next, ceil_div(Product::kBytesPerRequest, tiles)};
  for (int tile = 0; tile < tiles; ++tile) {
    const Range part = Range{0, rows}.part(tile, tiles);
    dispatch_tile<Product>(part.size(), x.from(part.begin), weights, sums.from(part.begin), ahead);
    ahead.address += ahead.step * Product::requests(x.width);
  }
}

}  // namespace
}  // namespace blockdraft

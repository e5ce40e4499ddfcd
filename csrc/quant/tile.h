// The tile for quantised weights. It unpacks each vector of codes once for all its rows.
#pragma once

#include "quant/layout.h"
#include "simd/tile.h"

namespace blockdraft {
namespace {

template <class Layout>
struct Quantized {
  using Element = char;
  using Block = typename Layout::Block;
  using Sum = typename Layout::Sum;
  using Input = InputBlock<Layout::kGroups>;
  using Inputs = Matrix<const Input>;
  static constexpr Index kMaxRows = kIntegerTileRows;

  // sums[r][c] += the product of x[r] and output c's weights, adding group by group.
  template <Index kRows>
  static __attribute__((noinline)) void tile(Inputs x, const char* weights, Index, Rows sums,
                                             Lookahead ahead) {
    Floats totals[kRows][2];
    for (Index r = 0; r < kRows; ++r) __builtin_memcpy(totals[r], sums[r], sizeof totals[r]);
    for (Index first = 0; first < x.width; first += kRunBlocks) {
      Floats factors[1 + Layout::kBiased][2];
      if constexpr (Layout::kFactored) {
        const auto& stored = *reinterpret_cast<const typename Layout::Factors*>(weights);
        for (Index i = 0; i < 2 * (1 + Layout::kBiased); ++i) {
          factors[i / 2][i % 2] = Layout::widen(stored.values[i / 2] + i % 2 * kLanes);
        }
        weights += sizeof stored;
      }
      const Index end = min(first + kRunBlocks, x.width);
#pragma GCC unroll 1
      for (Index index = first; index < end; ++index, weights += sizeof(Block)) {
        ahead.request<kBytesPerRequest>();
        const Block& block = *reinterpret_cast<const Block*>(weights);
#pragma GCC unroll 2
        for (Index group = 0; group < Layout::kGroups; ++group) {
          add_group({x.data + index, x.stride, 1}, block, group, factors, totals);
        }
      }
    }
    for (Index r = 0; r < kRows; ++r) __builtin_memcpy(sums[r], totals[r], sizeof totals[r]);
  }

  static BLOCKDRAFT_INLINE Index requests(Index blocks) { return blocks; }
  static constexpr Index kBytesPerRequest =
      sizeof(Block) + Layout::kFactored * sizeof(typename Layout::Factors) / kRunBlocks;

 private:
  template <Index kRows>
  static BLOCKDRAFT_INLINE void add_group(Inputs x, const Block& block, Index group,
                                          const Floats (*factors)[2], Floats (&totals)[kRows][2]) {
    constexpr Index kQuads = Layout::kGroup / 4;
    Words dots[kRows][2];
#pragma GCC unroll 16
    for (Index r = 0; r < kRows; ++r) {
      dots[r][0] = dots[r][1] = Words{} + (Layout::kCentred ? x[r]->starts[group] : 0);
    }
#pragma GCC unroll 8
    for (Index quad = group * kQuads; quad < (group + 1) * kQuads; ++quad) {
      const Words low = Layout::levels(block.codes[quad / 4], quad % 4);
      const Words high = Layout::levels(block.codes[quad / 4], quad % 4 + 4);
#pragma GCC unroll 16
      for (Index r = 0; r < kRows; ++r) {
        const Words activations = Words{} + load<uint32_t>(x[r]->values + 4 * quad);
        dots[r][0] = Sum::add(low, activations, dots[r][0]);
        dots[r][1] = Sum::add(high, activations, dots[r][1]);
        pin(dots[r][0], dots[r][1]);
      }
    }

    const auto read = [&](Index kind, Index side) __attribute__((always_inline)) {
      const Floats stored = Layout::widen(block.scales[group][kind] + side * kLanes);
      return Layout::kFactored ? stored * factors[kind][side] : stored;
    };
#pragma GCC unroll 2
    for (Index side = 0; side < 2; ++side) {
      const Floats scale = read(0, side);
      Floats bias = read(Layout::kBiased, side);
      if (Layout::kCentred) bias = multiply_add(scale, splat(Sum::kZero), bias);
#pragma GCC unroll 16
      for (Index r = 0; r < kRows; ++r) {
        Floats& total = totals[r][side];
        total = multiply_add(Sum::total(dots[r][side]), scale * x[r]->scale, total);
        if (Layout::kBiased) total = multiply_add(bias, splat(x[r]->sums[group]), total);
      }
    }
  }
};

}  // namespace
}  // namespace blockdraft

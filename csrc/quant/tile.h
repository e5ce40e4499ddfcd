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
  static __attribute__((noinline)) void tile(Inputs x, const char* weights, Rows sums,
                                             Lookahead ahead) {
    // With byte-wide scales, a run is summed in units of their factor.
    const Index blocks_per_run = Layout::kFactored ? kRunBlocks : x.width;
    for (Index first = 0; first < x.width; first += blocks_per_run) {
      Floats units[2] = {splat(1), splat(1)}, bias_factors[2] = {}, totals[kRows][2] = {};
      if constexpr (Layout::kFactored) {
        const auto& factors = *reinterpret_cast<const typename Layout::Factors*>(weights);
        for (Index side = 0; side < 2; ++side) {
          units[side] = Float16::widen(factors.values[0] + side * kLanes) * kUnit;
          bias_factors[side] =
              Float16::widen(factors.values[Layout::kBiased] + side * kLanes) / units[side];
        }
        weights += sizeof factors;
      }
      const Index end = min(first + blocks_per_run, x.width);
#pragma GCC unroll 1
      for (Index index = first; index < end; ++index, weights += sizeof(Block)) {
        const Block& block = *reinterpret_cast<const Block*>(weights);
#pragma GCC unroll 2
        for (Index group = 0; group < Layout::kGroups; ++group) {
          add_group({x.data + index, x.stride, 1}, block, group, bias_factors, totals, ahead);
        }
      }
#pragma GCC unroll 16
      for (Index i = 0; i < 2 * kRows; ++i) {
        float* sum = sums[i / 2] + i % 2 * kLanes;
        store(sum, multiply_add(totals[i / 2][i % 2], units[i % 2], load(sum)));
      }
    }
  }

  static BLOCKDRAFT_INLINE Index requests(Index blocks) { return blocks; }
  static constexpr Index kBytesPerRequest =
      sizeof(Block) + Layout::kFactored * sizeof(typename Layout::Factors) / kRunBlocks;

 private:
  static constexpr bool kScalesHalves = Layout::kFactored && Sum::kInHalves;
  static constexpr float kScaleGain = kScalesHalves ? 256 : 1;
  static constexpr float kUnit = Layout::kUnit / kScaleGain;

  static constexpr Index kQuads = Layout::kGroup / 4;

  // The weights of four inputs, for one side of the panel.
  static BLOCKDRAFT_INLINE Words levels(const Block& block, Index quad, Index side) {
    return Layout::levels(block.codes[quad / 4], quad % 4 + 4 * side);
  }

  template <Index kRows>
  static BLOCKDRAFT_INLINE void add_quad(Inputs x, const Block& block, Index quad, Index first_row,
                                         Words (&dots)[kRows][2]) {
    const Words low = levels(block, quad, 0), high = levels(block, quad, 1);
#pragma GCC unroll 16
    for (Index r = first_row; r < kRows; ++r) {
      const Words activations = Words{} + load<uint32_t>(x[r]->values + 4 * quad);
      dots[r][0] = Sum::add(low, activations, dots[r][0]);
      dots[r][1] = Sum::add(high, activations, dots[r][1]);
      pin(dots[r][0], dots[r][1]);
    }
  }

  // Adds a group to as many rows as can be taken two at a time, and returns their number.
  template <Index kRows>
  static BLOCKDRAFT_INLINE Index add_pairs([[maybe_unused]] Inputs x,
                                           [[maybe_unused]] const Block& block,
                                           [[maybe_unused]] Index group,
                                           [[maybe_unused]] Words (&dots)[kRows][2]) {
#if defined(BLOCKDRAFT_I8MM)
#pragma GCC unroll 2
    for (Index side = 0; side < 2; ++side) {
#pragma GCC unroll 8
      for (Index r = 1; r < kRows; r += 2) MatrixDot::transpose(dots[r - 1][side], dots[r][side]);
#pragma GCC unroll 4
      for (Index quad = group * kQuads; quad < (group + 1) * kQuads; quad += 2) {
        const Words weights[2] = {levels(block, quad, side), levels(block, quad + 1, side)};
#pragma GCC unroll 8
        for (Index r = 1; r < kRows; r += 2) {
          MatrixDot::add(weights, x[r - 1]->values + 4 * quad, x[r]->values + 4 * quad,
                         dots[r - 1][side], dots[r][side]);
        }
      }
#pragma GCC unroll 8
      for (Index r = 1; r < kRows; r += 2) MatrixDot::transpose(dots[r - 1][side], dots[r][side]);
    }
    return kRows / 2 * 2;
#else
    return 0;
#endif
  }

  template <Index kRows>
  static BLOCKDRAFT_INLINE void add_group(Inputs x, const Block& block, Index group,
                                          const Floats* bias_factors, Floats (&totals)[kRows][2],
                                          Lookahead& ahead) {
    Words dots[kRows][2];
#pragma GCC unroll 16
    for (Index r = 0; r < kRows; ++r) {
      dots[r][0] = dots[r][1] = Words{} + (Layout::kCentred ? x[r]->starts[group] : 0);
    }
    const Index paired = add_pairs(x, block, group, dots);
#pragma GCC unroll 8
    for (Index quad = group * kQuads; quad < (group + 1) * kQuads; ++quad) {
      ahead.request<kBytesPerRequest>(quad, kQuantBlock / 4);
      add_quad(x, block, quad, paired, dots);
    }

#pragma GCC unroll 2
    for (Index side = 0; side < 2; ++side) {
      const auto* scales = block.scales[group][0] + side * kLanes;
      const Floats scale = Layout::widen(scales);
      Floats bias = Layout::widen(block.scales[group][Layout::kBiased] + side * kLanes);
      if (Layout::kFactored) bias *= bias_factors[side];
      if (Layout::kCentred) bias = multiply_add(scale, splat(Sum::kZero * kScaleGain), bias);
#pragma GCC unroll 16
      for (Index r = 0; r < kRows; ++r) {
        Floats& total = totals[r][side];
        if constexpr (kScalesHalves) {
          total = multiply_add(add_scaled_halves(dots[r][side], scales), splat(x[r]->scale), total);
        } else {
          total = multiply_add(Sum::total(dots[r][side]), scale * x[r]->scale, total);
        }
        if (Layout::kBiased) total = multiply_add(bias, splat(x[r]->sums[group]), total);
      }
    }
  }
};

}  // namespace
}  // namespace blockdraft

// Quantising float weights: the search for the scales whose grids lie nearest to them.
#pragma once

#include "quant/activations.h"
#include "quant/layout.h"

namespace blockdraft {
namespace {

// Its bfloat16 scales have the whole range of a float, on which the screen's bound relies.
struct Int8 {
  using Packed = Layout<8, Scales::kBfloat16>;

  // Fills a run for each of kLanes rows.
  static void fit(Matrix<const float> rows, const float*, Run* runs) {
    for (Index lane = 0; lane < kLanes; ++lane) {
      for (Index index = 0; index < ceil_div(rows.width, kQuantBlock); ++index) {
        const FloatBlock block(rows[lane], rows.width, index);
        const uint32_t bits = uint32_t(uint16_t(runs[lane].scales[index] = choose(block))) << 16;
        int8_t levels[kQuantBlock];
        block.round(load<float>(&bits), levels);
        for (Index i = 0; i < kQuantBlock; ++i) {
          runs[lane].codes[index * kQuantBlock + i] = levels[i] + 128;
        }
      }
    }
  }

 private:
  // The best of the first few scales at which nothing is clipped.
  static uint16_t choose(const FloatBlock& block) {
    constexpr uint32_t kCandidates = 4;
    const float tightest = block.tightest_scale();
    const uint32_t first = (load<uint32_t>(&tightest) + 0xffff) >> 16;
    uint32_t best = first;
    float least = kInfinity;
    for (uint32_t candidate = first; candidate < first + kCandidates; ++candidate) {
      const uint32_t bits = candidate << 16;
      const float error = block.squared_error(load<float>(&bits));
      best = error < least ? candidate : best;
      least = error < least ? error : least;
    }
    return best;
  }
};

// Fewer bits, with byte-wide scales. Each lane searches for another row, so lanes never meet.
template <class Packed_>
struct Searched {
  using Packed = Packed_;

  // `importance` weighs the squared error of each input's weights.
  static void fit(Matrix<const float> rows, const float* importance, Run* runs) {
    const Index count = round_up(rows.width, kQuantBlock) / kGroup;
    Group groups[kRun / kGroup];
    Grid grids[kRun / kGroup], largest{};
    Floats faults{};  // NaN where a weight is not finite, so that the fault reaches the output.
    for (Index g = 0; g < count; ++g) {
      for (Index i = 0, input = g * kGroup; i < kGroup; ++i, ++input) {
        const bool inside = input < rows.width;
        Floats& x = groups[g].x[i];
        for (Index lane = 0; lane < kLanes; ++lane) x[lane] = inside ? rows[lane][input] : 0;
        groups[g].importance[i] = splat(inside ? importance[input] : 0);
        faults += x * 0;
      }
      grids[g] = groups[g].search();
      largest = {max(largest.scale, abs(grids[g].scale)), max(largest.bias, abs(grids[g].bias))};
    }

    const Halves scale_bits = factor_for(largest.scale), bias_bits = factor_for(largest.bias);
    const Grid factor{widen_float16(scale_bits), widen_float16(bias_bits)};
    for (Index g = 0; g < count; ++g) {
      const Floats scale = nearest(grids[g].scale / factor.scale, -127, 127);
      const Floats bias = nearest(grids[g].bias / factor.bias, -127, 127);
      const Floats inverse = inverse_of(scale * factor.scale);
      for (Index i = 0; i < kGroup; ++i) {
        const Floats level = level_of(groups[g].x[i], bias * factor.bias, inverse);
        const Ints codes = __builtin_convertvector(level - kLowest, Ints);
        for (Index lane = 0; lane < kLanes; ++lane) runs[lane].codes[g * kGroup + i] = codes[lane];
      }
      for (Index lane = 0; lane < kLanes; ++lane) {
        runs[lane].scales[g] = scale[lane];
        runs[lane].biases[g] = bias[lane];
        runs[lane].scale_factor = faults[lane] == 0 ? scale_bits[lane] : kNotANumber;
        runs[lane].bias_factor = bias_bits[lane];
      }
    }
  }

 private:
  static constexpr Index kGroup = Packed::kGroup;
  static constexpr float kLowest = Packed::level(0), kSteps = (1 << Packed::kBits) - 1;
  static constexpr uint16_t kNotANumber = 0x7e00;

  struct Grid {
    Floats scale, bias;
  };

  // NaN becomes `low`.
  static BLOCKDRAFT_INLINE Floats nearest(Floats x, float low, float high) {
    return min(max(x, splat(low)), splat(high)) + kRounder - kRounder;
  }
  static BLOCKDRAFT_INLINE Floats inverse_of(Floats x) { return x != 0 ? 1 / x : Floats{}; }
  static BLOCKDRAFT_INLINE Floats level_of(Floats x, Floats bias, Floats inverse) {
    return nearest((x - bias) * inverse, kLowest, kLowest + kSteps);
  }
  // The float16 just above 1/127 of the largest, so never zero.
  static Halves factor_for(Floats largest) {
    return narrow_float16(min(largest / 127, splat(6e4f))) + 1;
  }

  struct Group {
    Floats x[kGroup], importance[kGroup];

    // Tries grids that clip more or less of either end, and refits each to the levels it gives.
    Grid search() const {
      Floats low = x[0], high = x[0];
      Search best;
      for (Index i = 0; i < kGroup; ++i) {
        low = min(low, x[i]), high = max(high, x[i]);
        best.weighted[i] = importance[i] * x[i];
        best.total += importance[i], best.sum += best.weighted[i];
      }
      if constexpr (Packed::kBiased) {
        best.grid = {(high - low) / kSteps, low};
        for (const float below : {-0.3f, 0.f, 0.3f, 0.6f}) {
          for (const float above : {-0.3f, 0.f, 0.3f, 0.6f}) {
            const Floats step = (high - low) / (kSteps + below + above);
            refit({step, low + below * step}, best);
          }
        }
      } else {
        const Floats extreme = high > -low ? high : low;  // It gets the longer, negative side.
        best.grid = {extreme / kLowest, Floats{}};
        for (float reach = kLowest - 1; reach < kLowest + 5; reach += 0.3f) {
          refit({extreme / reach, Floats{}}, best);
        }
      }
      for (int round = 0; round < 3; ++round) refit(best.grid, best);
      return best.grid;
    }

   private:
    struct Search {
      Floats weighted[kGroup], total{}, sum{};
      Grid grid;
      Floats explained{};  // The weights' sum of squares, less the grid's squared error.
    };

    // Weighted least squares.
    BLOCKDRAFT_INLINE void refit(Grid start, Search& best) const {
      const Floats inverse = inverse_of(start.scale);
      Floats levels{}, squares{}, products{};
      for (Index i = 0; i < kGroup; ++i) {
        const Floats level = level_of(x[i], start.bias, inverse), weighted = importance[i] * level;
        levels += weighted;
        squares = multiply_add(weighted, level, squares);
        products = multiply_add(best.weighted[i], level, products);
      }
      Grid grid{products / squares, Floats{}};
      Floats spread = squares;
      if (Packed::kBiased) {
        const Floats mean = levels / best.total;
        spread -= mean * levels;
        grid.scale = (products - mean * best.sum) / spread;
        grid.bias = best.sum / best.total - mean * grid.scale;
      }
      const Floats explained = grid.scale * products + grid.bias * best.sum;
      const auto better = (explained > best.explained) & (spread > 1e-3f * squares);
      best.explained = better ? explained : best.explained;
      best.grid = {better ? grid.scale : best.grid.scale, better ? grid.bias : best.grid.bias};
    }
  };
};

}  // namespace
}  // namespace blockdraft

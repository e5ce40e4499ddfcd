// Rounding activations to bytes, in blocks along a row. A block's products with quantised weights
// add up exactly, so a row's result is as independent of its pass as in floating point.
#pragma once

#include "simd/dot.h"

namespace blockdraft {
namespace {

// The floats of one block, with zeros past the end of their row.
class FloatBlock {
 public:
  BLOCKDRAFT_INLINE FloatBlock(const float* row, Index width, Index block) {
    const Index first = block * kQuantBlock;
    if (first + kQuantBlock <= width) {
      read(row + first);
    } else {
      float padded[kQuantBlock] = {};
      __builtin_memcpy(padded, row + first, (width - first) * sizeof(float));
      read(padded);
    }
  }

  // The smallest scale at which every value fits a byte. It is never zero, and it is infinite if
  // a value is not finite, so that such a fault reaches the output.
  float tightest_scale() const { return max_lanes(peaks()) / 127; }

  BLOCKDRAFT_INLINE Floats peaks() const {
    Floats peaks = splat(1e-30f);
    for (const Floats v : vectors_) {
      const Floats size = abs(v);
      peaks = max(peaks, size < kInfinity ? size : splat(kInfinity));
    }
    return peaks;
  }

  float squared_error(float scale) const {
    Floats errors{};
    for (const Floats v : vectors_) {
      const Floats error = (shifted(v, scale) - kRounder) * scale - v;
      errors = multiply_add(error, error, errors);
    }
    return sum_lanes(errors);
  }

  // Rounds one of `parts` equal parts of the block. Returns the lanes' sums of its bytes.
  BLOCKDRAFT_INLINE Floats round(float scale, int8_t* out, Index part = 0, Index parts = 1) const {
    Floats sums{};
    for (Index i = part * kVectors / parts; i < (part + 1) * kVectors / parts; ++i) {
      const Floats rounded = shifted(vectors_[i], scale);
      store_low_bytes(out + i * kLanes, Ints(rounded));
      sums += rounded - kRounder;
    }
    return scale < kInfinity ? sums : Floats{};
  }

 private:
  static constexpr Index kVectors = kQuantBlock / kLanes;

  BLOCKDRAFT_INLINE void read(const float* values) {
    for (Index i = 0; i < kVectors; ++i) vectors_[i] = load(values + i * kLanes);
  }
  static BLOCKDRAFT_INLINE Floats shifted(Floats v, float scale) {
    return multiply_add(v, splat(1 / scale), splat(kRounder));
  }

  Floats vectors_[kVectors];
};

template <class Dot, Index kGroups>
void quantize_inputs(const float* x, Index width, void* inputs) {
  auto* out = static_cast<InputBlock<kGroups>*>(inputs);
  const Index blocks = ceil_div(width, kQuantBlock);
  // In one loop, a block's chain of steps would be too long to overlap with the next block's.
  for (Index index = 0; index < blocks; ++index) {
    out[index].scale = FloatBlock(x, width, index).tightest_scale();
  }
  for (Index index = 0; index < blocks; ++index, ++out) {
    const FloatBlock block(x, width, index);
    const float scale = out->scale;
    for (Index group = 0; group < kGroups; ++group) {
      const auto sums = fold<4>(block.round(scale, out->values, group, kGroups), kAdd);
      const float first = sums[0] + sums[1], second = sums[2] + sums[3];
      out->starts[group] = Dot::start(first, second);
      out->sums[group] = scale * (first + second);
    }
  }
}

}  // namespace
}  // namespace blockdraft

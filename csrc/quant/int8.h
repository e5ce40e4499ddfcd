// Eight-bit weights and activations. Both are quantised in blocks along a row, and a block's
// products add up exactly, so a row's result is as independent of its pass as in floating point.
#pragma once

#include "simd/tile.h"

namespace blockdraft {
namespace {

constexpr Index kQuads = kQuantBlock / 4;  // A lane multiplies four bytes at a time.
constexpr Index kBlockVectors = kQuantBlock / kLanes;

// One block of a panel of weights.
struct Int8 {
  struct Element {
    int32_t quads[kQuads][kPanel];
    uint16_t scales[kPanel];  // bfloat16
  };
  static_assert(sizeof(Element) == kPanel * kInt8BlockBytes);

  using Inputs = Matrix<QuantizedBlock>;
  static constexpr Index kMaxRows = kIntegerTileRows;

  template <Index kRows>
  static __attribute__((noinline)) void tile(Inputs x, const Element* weights, Index, Rows sums,
                                             Lookahead ahead) {
    for (Index block = 0; block < x.width; ++block) {
      const Element& w = weights[block];
      Ints low[kRows], high[kRows];
#pragma GCC unroll 16
      for (Index r = 0; r < kRows; ++r) low[r] = high[r] = dot_start(x[r][block].offset);
#pragma GCC unroll 8
      for (Index quad = 0; quad < kQuads; ++quad) {
        ahead.request<kBytesPerRequest>();
        const Ints weight_low = load<Ints>(w.quads[quad]);
        const Ints weight_high = load<Ints>(w.quads[quad] + kLanes);
#pragma GCC unroll 16
        for (Index r = 0; r < kRows; ++r) {
          const Ints activation = Ints{} + load<int32_t>(x[r][block].values + 4 * quad);
          low[r] = dot_add(weight_low, activation, low[r]);
          high[r] = dot_add(weight_high, activation, high[r]);
          pin(low[r], high[r]);
        }
      }
      const Floats scale_low = widen_scales(w.scales), scale_high = widen_scales(w.scales + kLanes);
#pragma GCC unroll 16
      for (Index r = 0; r < kRows; ++r) {
        accumulate(sums[r], low[r], scale_low * x[r][block].scale);
        accumulate(sums[r] + kLanes, high[r], scale_high * x[r][block].scale);
      }
    }
  }

  static BLOCKDRAFT_INLINE Index panel_bytes(Index blocks) { return blocks * sizeof(Element); }
  static BLOCKDRAFT_INLINE Index requests(Index blocks) { return blocks * kQuads; }
  static constexpr Index kBytesPerRequest = sizeof(Element) / kQuads;

 private:
  static BLOCKDRAFT_INLINE Floats widen_scales(const uint16_t* scales) {
    return Floats(__builtin_convertvector(load<Halves>(scales), Words) << 16);
  }
  static BLOCKDRAFT_INLINE void accumulate(float* sum, Ints dot, Floats scale) {
    store(sum, multiply_add(__builtin_convertvector(dot, Floats), scale, load(sum)));
  }
};

// The floats of one block, with zeros past the end of their row.
class Block {
 public:
  Block(const float* row, Index width, Index block) {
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
  float tightest_scale() const {
    Floats peaks = splat(1e-30f);
    for (const Floats v : vectors_) {
      const Floats size = Floats(Words(v) & 0x7fffffffu);
      peaks = max(peaks, size < kInfinity ? size : splat(kInfinity));
    }
    return max_lanes(peaks) / 127;
  }

  float squared_error(float scale) const {
    Floats errors{};
    for (const Floats v : vectors_) {
      const Floats error = (shifted(v, scale) - kRounder) * scale - v;
      errors = multiply_add(error, error, errors);
    }
    return sum_lanes(errors);
  }

  // Returns the sum of the bytes.
  int32_t round(float scale, int8_t* out) const {
    Floats sums{};
    for (Index i = 0; i < kBlockVectors; ++i) {
      const Floats rounded = shifted(vectors_[i], scale);
      store_low_bytes(out + i * kLanes, Ints(rounded));
      sums += rounded - kRounder;
    }
    return scale < kInfinity ? sum_lanes(sums) : 0;
  }

 private:
  BLOCKDRAFT_INLINE void read(const float* values) {
    for (Index i = 0; i < kBlockVectors; ++i) vectors_[i] = load(values + i * kLanes);
  }
  static BLOCKDRAFT_INLINE Floats shifted(Floats v, float scale) {
    return multiply_add(v, splat(1 / scale), splat(kRounder));
  }

  Floats vectors_[kBlockVectors];
};

void quantize(const float* x, Index width, QuantizedBlock* out) {
  for (Index index = 0; index < ceil_div(width, kQuantBlock); ++index, ++out) {
    const Block block(x, width, index);
    out->scale = block.tightest_scale();
    out->offset = -128 * block.round(out->scale, out->values);
  }
}

void ceilings(const float* estimates, const float* spreads, float reach, Index panels, float* out) {
  const auto ceiling = [&](Index i) {
    return multiply_add(load(spreads + i), splat(reach), load(estimates + i));
  };
  for (Index panel = 0; panel < panels; ++panel) {
    out[panel] = max_lanes(max(ceiling(panel * kPanel), ceiling(panel * kPanel + kLanes)));
  }
}

// Of the first few bfloat16 scales that fit, the one whose grid lies nearest the weights.
uint16_t choose_scale(const Block& block) {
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

void pack_int8(const float* weights, Index width, void* panel) {
  auto* out = static_cast<Int8::Element*>(panel);
  for (Index index = 0; index < ceil_div(width, kQuantBlock); ++index, ++out) {
    for (Index column = 0; column < kPanel; ++column) {
      const Block block(weights + column * width, width, index);
      const uint32_t bits = uint32_t{out->scales[column] = choose_scale(block)} << 16;
      int8_t values[kQuantBlock];
      block.round(load<float>(&bits), values);
      for (Index quad = 0; quad < kQuads; ++quad) {
        out->quads[quad][column] = load<int32_t>(values + 4 * quad);
      }
    }
  }
}

}  // namespace
}  // namespace blockdraft

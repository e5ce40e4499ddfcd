// The blocks of GGUF's IQ types below four bits. In a file, an index into a codebook stands for
// several weights. In memory each weight has a code of its own, so that the one tile serves these
// too: the number of its level in the codebook, under a sign bit.
#pragma once

#include "quant/codebooks.h"
#include "quant/gguf.h"

namespace blockdraft {
namespace {
namespace gguf {

struct Iq3SLevels : Levels<5> {
  static constexpr int8_t kLevels[16] = {1,  3,  5,  7,  9,  11,  13,  15,
                                         -1, -3, -5, -7, -9, -11, -13, -15};
};

struct Iq3XxsLevels : Levels<8, 4> {
  static constexpr int8_t kLevels[16] = {4,  12,  20,  28,  36,  44,  52,  62,
                                         -4, -12, -20, -28, -36, -44, -52, -62};
};

struct Iq2Levels : Levels<8, 8> {
  static constexpr int8_t kLevels[16] = {8, 25, 43, 0, -8, -25, -43};
};

struct Iq1Levels : Levels<5, 8> {  // -1, 0 and 1, shifted by an eighth that has the sign.
  static constexpr int8_t kLevels[16] = {-7, 1, 9, 0, -9, -1, 7};
};

// Writes the codes of a codebook's point. Bit i of `signs` is the top bit of code i.
template <class Packed, Index kSize = 8>
BLOCKDRAFT_INLINE void read_point(const char* codebook, Index index, uint32_t signs,
                                  uint8_t* codes) {
  for (Index i = 0; i < kSize; i += 4) {
    const uint32_t digits = load<uint32_t>(codebook + index * kSize + i) - '0' * 0x01010101u;
    const uint32_t quad = digits | bits_to_bytes(signs >> i) << (Packed::kBits - 1);
    __builtin_memcpy(codes + i, &quad, 4);
  }
}

// Eight signs from the low seven bits. The last makes the number of minus signs even.
BLOCKDRAFT_INLINE uint32_t even_signs(uint32_t bits) {
  return (bits & 127) | __builtin_parity(bits & 127) << 7;
}

// Scales are odd numbers, stored without their last bit.
BLOCKDRAFT_INLINE int odd(uint32_t bits) { return 2 * bits + 1; }

BLOCKDRAFT_INLINE uint32_t nibble(const uint8_t* bytes, Index index) {
  return bytes[index / 2] >> index % 2 * 4 & 15;
}

struct Iq3S {
  using Packed = Layout<4, Scales::kBytes, false, 32, Iq3SLevels>;
  static constexpr Index kWeights = 256;
  uint16_t factor;
  uint8_t low_indices[64], high_indices[8], signs[32], scales[4];

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 8; ++i) run.scales[i] = odd(nibble(scales, i));
    for (Index i = 0; i < 64; ++i) {
      const Index index = low_indices[i] | (high_indices[i / 8] >> i % 8 & 1) << 8;
      read_point<Packed, 4>(codebooks::kIq3S, index, nibble(signs, i), run.codes + 4 * i);
    }
  }
};

struct Iq3Xxs {
  using Packed = Layout<4, Scales::kBytes, false, 32, Iq3XxsLevels>;
  static constexpr Index kWeights = 256;
  uint16_t factor;
  uint8_t indices[64], words[8][4];  // A word is four sets of signs, then a scale.

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 8; ++i) run.scales[i] = odd(words[i][3] >> 4);
    for (Index i = 0; i < 64; ++i) {
      const uint32_t signs = even_signs(load<uint32_t>(words[i / 8]) >> i / 2 % 4 * 7) >> i % 2 * 4;
      read_point<Packed, 4>(codebooks::kIq3Xxs, indices[i], signs, run.codes + 4 * i);
    }
  }
};

struct Iq2S {
  using Packed = Layout<3, Scales::kBytes, false, 16, Iq2Levels>;
  static constexpr Index kWeights = 256;
  uint16_t factor;
  uint8_t low_indices[32], signs[32], high_indices[8], scales[8];

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 16; ++i) run.scales[i] = odd(nibble(scales, i));
    for (Index i = 0; i < 32; ++i) {
      const Index index = low_indices[i] | (high_indices[i / 4] >> i % 4 * 2 & 3) << 8;
      read_point<Packed>(codebooks::kIq2S, index, signs[i], run.codes + 8 * i);
    }
  }
};

struct Iq2Xs {
  using Packed = Iq2S::Packed;
  static constexpr Index kWeights = 256;
  uint16_t factor, points[32];  // Nine bits of index, then the signs.
  uint8_t scales[8];

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 16; ++i) run.scales[i] = odd(nibble(scales, i));
    for (Index i = 0; i < 32; ++i) {
      const uint32_t signs = even_signs(points[i] >> 9);
      read_point<Packed>(codebooks::kIq2Xs, points[i] & 511, signs, run.codes + 8 * i);
    }
  }
};

struct Iq2Xxs {
  using Packed = Layout<3, Scales::kBytes, false, 32, Iq2Levels>;
  static constexpr Index kWeights = 256;
  uint16_t factor;
  struct {
    uint8_t indices[4], word[4];  // As in IQ3_XXS.
  } groups[8];

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 8; ++i) run.scales[i] = odd(groups[i].word[3] >> 4);
    for (Index i = 0; i < 32; ++i) {
      const auto& [indices, word] = groups[i / 4];
      const uint32_t signs = even_signs(load<uint32_t>(word) >> i % 4 * 7);
      read_point<Packed>(codebooks::kIq2Xxs, indices[i % 4], signs, run.codes + 8 * i);
    }
  }
};

struct Iq1M {
  using Packed = Layout<3, Scales::kBytes, false, 16, Iq1Levels>;
  static constexpr Index kWeights = 256;
  uint8_t low_indices[32], nibbles[16];  // Three more bits of an index, then the shift's sign.
  uint16_t words[4];                     // Four scales, then a quarter of the factor.

  void unpack(Run& run, Index) const {
    run.scale_factor = 0;
    for (Index i = 0; i < 4; ++i) run.scale_factor |= words[i] >> 12 << 4 * i;
    for (Index i = 0; i < 16; ++i) run.scales[i] = odd(words[i / 4] >> i % 4 * 3 & 7);
    for (Index i = 0; i < 32; ++i) {
      const uint32_t high = nibble(nibbles, i), index = low_indices[i] | (high & 7) << 8;
      read_point<Packed>(codebooks::kIq1, index, high & 8 ? 255 : 0, run.codes + 8 * i);
    }
  }
};

// A group has one shift. If that is negative, its scale and weights are negated, which saves a bit.
struct Iq1S {
  using Packed = Layout<2, Scales::kBytes, false, 32, Iq1Levels>;
  static constexpr Index kWeights = 256;
  uint16_t factor;
  uint8_t low_indices[32];
  uint16_t words[8];  // Three more bits of four indices, a scale, and the shift's sign.

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 32; ++i) {
      const Index index = low_indices[i] | (words[i / 4] >> i % 4 * 3 & 7) << 8;
      read_point<Packed>(codebooks::kIq1, index, 0, run.codes + 8 * i);
    }
    for (Index group = 0; group < 8; ++group) {
      run.scales[group] = odd(words[group] >> 12 & 7);
      if (!(words[group] & kSign)) continue;
      run.scales[group] *= -1;
      for (Index i = 32 * group; i < 32 * (group + 1); ++i) run.codes[i] = 2 - run.codes[i];
    }
  }
};

}  // namespace gguf
}  // namespace
}  // namespace blockdraft

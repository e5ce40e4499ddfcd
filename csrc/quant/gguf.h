// The blocks of GGUF files. Each unpacks into its place in a Run, and names the layout that holds
// it. All floats here are float16.
#pragma once

#include "quant/layout.h"

namespace blockdraft {
namespace {
namespace gguf {

constexpr uint16_t kSign = 0x8000;  // The K types subtract their bias.

struct NonLinear : Levels<8> {
  static constexpr int8_t kLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                         1,    13,   25,  38,  53,  69,  89,  113};
};

struct Float4 : Levels<5> {  // Doubled, to make them whole.
  static constexpr int8_t kLevels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
};

// kBytes bytes hold as many codes in their lowest kBits bits, the next as many in the next kBits,
// and so on. Those bits go to `codes` at bit kAt, beside the lower bits that are there already.
template <int kBits, Index kBytes, int kAt = 0>
BLOCKDRAFT_INLINE void spread(const uint8_t* bytes, Index count, uint8_t* codes) {
  using Sixteen = uint32_t __attribute__((vector_size(16)));
  constexpr uint32_t kMask = ((1 << kBits) - 1) * 0x01010101;
  constexpr Index kPerChunk = kBytes * 8 / kBits;
#pragma GCC unroll 16
  for (Index i = 0; i < count; i += 16) {
    const Sixteen stored = load<Sixteen>(bytes + i / kPerChunk * kBytes + i % kBytes);
    Sixteen bits = (stored >> uint32_t(i % kPerChunk / kBytes * kBits) & kMask) << kAt;
    if (kAt) bits |= load<Sixteen>(codes + i);
    __builtin_memcpy(codes + i, &bits, sizeof bits);
  }
}

// Bit i of the low four becomes the lowest bit of byte i.
BLOCKDRAFT_INLINE uint32_t bits_to_bytes(uint32_t bits) {
  return (bits & 15) * 0x204081 & 0x01010101;
}

// Bit i of the four bytes is code i's fifth bit.
BLOCKDRAFT_INLINE void add_fifth_bits(const uint8_t* bytes, uint8_t* codes) {
  for (Index i = 0; i < 8; ++i) {
    const uint32_t fifths = bits_to_bytes(bytes[i / 2] >> i % 2 * 4);
    const uint32_t quad = load<uint32_t>(codes + 4 * i) | fifths << 4;
    __builtin_memcpy(codes + 4 * i, &quad, 4);
  }
}

// Eight scales and eight biases of six bits each.
BLOCKDRAFT_INLINE void read_six_bit_scales(const uint8_t* bytes, Run& run) {
  for (Index i = 0; i < 4; ++i) {
    run.scales[i] = bytes[i] & 63;
    run.biases[i] = bytes[4 + i] & 63;
    run.scales[4 + i] = (bytes[8 + i] & 15) | bytes[i] >> 6 << 4;
    run.biases[4 + i] = bytes[8 + i] >> 4 | bytes[4 + i] >> 6 << 4;
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <int kBits, bool kBiased, class Table = Even>
struct Simple {
  using Packed = Layout<kBits, Scales::kFloat16, kBiased, 32, Table>;
  static constexpr Index kWeights = 32;
  uint16_t numbers[1 + kBiased];  // The scale, then the bias.
  uint8_t codes[4 * kBits];       // Fifth bits come first.

  void unpack(Run& run, Index block) const {
    run.scales[block] = numbers[0];
    run.biases[block] = numbers[kBiased];
    spread<4, 16>(codes + sizeof codes - 16, 32, run.codes + 32 * block);
    if (kBits == 5) add_fifth_bits(codes, run.codes + 32 * block);
  }
};

struct Q8_0 {
  using Packed = Layout<8, Scales::kFloat16>;
  static constexpr Index kWeights = 32;
  uint16_t scale;
  int8_t levels[32];

  void unpack(Run& __restrict run, Index block) const {
    run.scales[block] = scale;
    for (Index i = 0; i < 32; ++i) run.codes[32 * block + i] = levels[i] + 128;
  }
};

struct Mxfp4 {
  using Packed = Layout<4, Scales::kBfloat16, false, 32, Float4>;
  static constexpr Index kWeights = 32;
  uint8_t exponent, codes[16];

  void unpack(Run& run, Index block) const {
    run.scales[block] = exponent < 2 ? 0x20 << exponent : (exponent - 1) << 7;  // 2^(e - 128)
    spread<4, 16>(codes, 32, run.codes + 32 * block);
  }
};

struct Iq4Xs {
  using Packed = Layout<4, Scales::kBytes, false, 32, NonLinear>;
  static constexpr Index kWeights = 256;
  uint16_t factor, high_scales;
  uint8_t low_scales[4], codes[128];

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 8; ++i) {
      run.scales[i] =
          ((low_scales[i / 2] >> i % 2 * 4 & 15) | (high_scales >> 2 * i & 3) << 4) - 32;
    }
    spread<4, 16>(codes, 256, run.codes);
  }
};

struct Q2K {
  using Packed = Layout<2, Scales::kBytes, true, 16>;
  static constexpr Index kWeights = 256;
  uint8_t scales[16], codes[64];
  uint16_t scale_factor, bias_factor;

  void unpack(Run& run, Index) const {
    run.scale_factor = scale_factor;
    run.bias_factor = bias_factor ^ kSign;
    for (Index i = 0; i < 16; ++i) run.scales[i] = scales[i] & 15, run.biases[i] = scales[i] >> 4;
    spread<2, 32>(codes, 256, run.codes);
  }
};

struct Q3K {
  using Packed = Layout<3, Scales::kBytes, false, 16>;
  static constexpr Index kWeights = 256;
  uint8_t high_codes[32], low_codes[64], low_scales[8], high_scales[4];
  uint16_t factor;

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 16; ++i) {
      const int low = low_scales[i % 8] >> i / 8 * 4 & 15,
                high = high_scales[i % 4] >> i / 4 * 2 & 3;
      run.scales[i] = (low | high << 4) - 32;
    }
    spread<2, 32>(low_codes, 256, run.codes);
    spread<1, 32, 2>(high_codes, 256, run.codes);
  }
};

// Q4_K and Q5_K.
template <int kBits>
struct BiasedK {
  using Packed = Layout<kBits, Scales::kBytes, true>;
  static constexpr Index kWeights = 256;
  uint16_t scale_factor, bias_factor;
  uint8_t scales[12], codes[32 * kBits];  // Fifth bits come first.

  void unpack(Run& run, Index) const {
    run.scale_factor = scale_factor;
    run.bias_factor = bias_factor ^ kSign;
    read_six_bit_scales(scales, run);
    spread<4, 32>(codes + sizeof codes - 128, 256, run.codes);
    if (kBits == 5) spread<1, 32, 4>(codes, 256, run.codes);
  }
};

struct Q6K {
  using Packed = Layout<6, Scales::kBytes, false, 16>;
  static constexpr Index kWeights = 256;
  uint8_t low_codes[128], high_codes[64];
  int8_t scales[16];
  uint16_t factor;

  void unpack(Run& run, Index) const {
    run.scale_factor = factor;
    for (Index i = 0; i < 16; ++i) run.scales[i] = scales[i];
    spread<4, 64>(low_codes, 256, run.codes);
    spread<2, 32, 4>(high_codes, 256, run.codes);
  }
};

}  // namespace gguf
}  // namespace
}  // namespace blockdraft

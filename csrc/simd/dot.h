// Exact sums of byte products, four to a lane: quantised weights times quantised activations.
#pragma once

#include "simd/simd.h"

namespace blockdraft {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

#if defined(BLOCKDRAFT_AVX512) || defined(BLOCKDRAFT_AVXVNNI)
constexpr bool kHasDot = true, kDotIsUnsigned = true;
#elif defined(BLOCKDRAFT_NEON)
constexpr bool kHasDot = true, kDotIsUnsigned = false;
#else
constexpr bool kHasDot = false, kDotIsUnsigned = false;
#endif

// In each half of a lane, the sum of two products. The activations are signed.
template <bool kSigned>
BLOCKDRAFT_INLINE Words multiply_pairs(Words weights, Words activations) {
#if defined(BLOCKDRAFT_512_BITS)
  const __m512i w = __m512i(weights), x = __m512i(activations);
  if (!kSigned) return Words(_mm512_maddubs_epi16(w, x));
  // One factor must be unsigned, so the weights' signs move over to the activations.
  const __m512i flipped = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
  return Words(_mm512_maddubs_epi16(_mm512_abs_epi8(w), flipped));
#elif defined(BLOCKDRAFT_256_BITS)
  const __m256i w = __m256i(weights), x = __m256i(activations);
  return Words(kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                       : _mm256_maddubs_epi16(w, x));
#else
  const auto even = [](Words v) { return Shorts(UnsignedShorts(v) << 8) >> 8; };
  const auto odd = [](Words v) { return Shorts(v) >> 8; };
  return Words(even(weights) * even(activations) + odd(weights) * odd(activations));
#endif
}

// The sum of each lane's signed halves.
BLOCKDRAFT_INLINE Words add_halves(Words v) {
#if defined(BLOCKDRAFT_512_BITS)
  return Words(_mm512_madd_epi16(__m512i(v), _mm512_set1_epi16(1)));
#elif defined(BLOCKDRAFT_256_BITS)
  return Words(_mm256_madd_epi16(__m256i(v), _mm256_set1_epi16(1)));
#else
  return Words((Ints(v << 16) >> 16) + (Ints(v) >> 16));
#endif
}

// The same times 256 times the lane's scale, which on x86 takes no more instructions.
BLOCKDRAFT_INLINE Floats add_scaled_halves(Words v, const int8_t* scales) {
#if defined(BLOCKDRAFT_512_BITS) || defined(BLOCKDRAFT_256_BITS)
  Words places;  // Puts the lane's scale in the high byte of both its halves.
  for (uint32_t lane = 0; lane < kLanes; ++lane) places[lane] = (lane << 8 | 0x80) * 0x10001;
#endif
#if defined(BLOCKDRAFT_512_BITS)
  const __m512i bytes = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(scales));
  const __m512i sums = _mm512_madd_epi16(__m512i(v), _mm512_shuffle_epi8(bytes, __m512i(places)));
  return __builtin_convertvector(Ints(sums), Floats);
#elif defined(BLOCKDRAFT_256_BITS)
  const __m256i bytes = _mm256_set1_epi64x(load<int64_t>(scales));
  const __m256i sums = _mm256_madd_epi16(__m256i(v), _mm256_shuffle_epi8(bytes, __m256i(places)));
  return __builtin_convertvector(Ints(sums), Floats);
#else
  return __builtin_convertvector(Ints(add_halves(v)), Floats) * (256 * widen_bytes(scales));
#endif
}

// Sums of weights of kBits bits times activations within ±127.
//
// Most instructions want the weights unsigned, so those come raised by `kZero`, and a sum begins at
// a `start` that takes this off again. Without a dot instruction, narrow weights are summed in
// 16-bit halves. These may wrap on the way, but the finished sum fits: 32 weights of up to five
// bits, or 16 of six.
template <int kBits>
struct Dot {
  static constexpr bool kInHalves = !kHasDot && kBits < 8;
  static constexpr int kZero = kBits < 8 || kDotIsUnsigned ? 1 << (kBits - 1) : 0;

  // Given the sums of the activations that fall in a lane's first half, and in its second.
  static BLOCKDRAFT_INLINE uint32_t start(int32_t first, int32_t second) {
    if (!kInHalves) return -kZero * (first + second);
    return uint32_t(-kZero * second) << 16 | uint16_t(-kZero * first);
  }

  static BLOCKDRAFT_INLINE Words add(Words weights, Words activations, Words sums) {
#if defined(BLOCKDRAFT_AVX512)
    return Words(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(activations)));
#elif defined(BLOCKDRAFT_AVXVNNI)
    return Words(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(activations)));
#elif defined(BLOCKDRAFT_NEON)
    return Words(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(activations)));
#else
    const Words pairs = multiply_pairs<!kInHalves>(weights, activations);
    if (!kInHalves) return sums + add_halves(pairs);
    return Words(UnsignedShorts(sums) + UnsignedShorts(pairs));
#endif
  }

  static BLOCKDRAFT_INLINE Floats total(Words sums) {
    return __builtin_convertvector(Ints(kInHalves ? add_halves(sums) : sums), Floats);
  }
};

#if defined(BLOCKDRAFT_I8MM)
// The sums of two rows, over two vectors of weights that hold consecutive inputs. The instruction
// wants them transposed, with both rows of two outputs in each vector.
struct MatrixDot {
  static BLOCKDRAFT_INLINE void transpose(Words& upper, Words& lower) {
    const uint64x2_t a = uint64x2_t(upper), b = uint64x2_t(lower);
    upper = Words(vzip1q_u64(a, b)), lower = Words(vzip2q_u64(a, b));
  }
  static BLOCKDRAFT_INLINE void add(const Words (&weights)[2], const int8_t* upper_row,
                                    const int8_t* lower_row, Words& upper, Words& lower) {
    const int8x16_t rows = vcombine_s8(vld1_s8(upper_row), vld1_s8(lower_row));
    const uint32x4_t a = uint32x4_t(weights[0]), b = uint32x4_t(weights[1]);
    upper = Words(vmmlaq_s32(int32x4_t(upper), rows, int8x16_t(vzip1q_u32(a, b))));
    lower = Words(vmmlaq_s32(int32x4_t(lower), rows, int8x16_t(vzip2q_u32(a, b))));
  }
};
#endif

// Replaces each byte, which is below 16, with that entry of `table`.
BLOCKDRAFT_INLINE Words look_up(const uint8_t* table, Words indices) {
#if defined(BLOCKDRAFT_512_BITS)
  const __m512i entries = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(table));
  return Words(_mm512_shuffle_epi8(entries, __m512i(indices)));
#elif defined(BLOCKDRAFT_256_BITS)
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return Words(_mm256_shuffle_epi8(entries, __m256i(indices)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
#else
  using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));
  Bytes bytes = Bytes(indices);
  for (Index i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
  return Words(bytes);
#endif
}

}  // namespace
}  // namespace blockdraft

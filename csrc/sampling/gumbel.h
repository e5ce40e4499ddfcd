// Gumbel noise as a pure function of (seed, position, token), and sampling by its argmax.
#pragma once

#include <cmath>
#include <cstdint>

namespace blockdraft {

// SplitMix64's scrambling of a number.
inline uint64_t split_mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

class Gumbel {
 public:
  Gumbel(uint64_t seed, uint64_t position)
      : key_(split_mix(split_mix(seed + kGolden) + position * kGolden)) {}

  double operator()(uint64_t token) const { return noise(bits(token)); }

  // The token that maximises logit / temperature + noise among logits of at least `cutoff`.
  // `best` has the highest logit.
  int64_t argmax(const float* logits, int64_t size, int64_t best, double temperature,
                 float cutoff) const {
    const double peak = logits[best], scale = 1 / temperature;
    double best_score = (*this)(best);
    for (int64_t token = 0; token < size; ++token) {
      if (logits[token] < cutoff) continue;
      // Leading zeros bound the noise, which spares nearly every token two logarithms.
      const uint64_t random = bits(token);
      const double scaled = (logits[token] - peak) * scale;
      if (scaled + 0.7 * (__builtin_clzll(random | 1) + 1) < best_score) continue;
      if (const double score = scaled + noise(random); score > best_score) {
        best = token;
        best_score = score;
      }
    }
    return best;
  }

 private:
  static constexpr uint64_t kGolden = 0x9e3779b97f4a7c15;  // SplitMix64's step.

  uint64_t bits(uint64_t token) const { return split_mix(key_ + token * kGolden); }

  static double noise(uint64_t random) {
    const double uniform = ((random >> 12) + 0.5) * 0x1p-52;
    return -std::log(-std::log1p(-uniform));
  }

  uint64_t key_;
};

}  // namespace blockdraft

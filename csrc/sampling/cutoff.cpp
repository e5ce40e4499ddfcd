#include "sampling/cutoff.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "sampling/shortlist.h"
#include "simd/simd.h"

namespace blockdraft {
namespace {

std::vector<float> at_least(float least, const float* logits, Index size) {
  std::vector<float> kept;
  std::copy_if(logits, logits + size, std::back_inserter(kept),
               [=](float x) { return x >= least; });
  return kept;
}

float nucleus(const float* logits, Index size, float peak, float temperature, double top_p) {
  const auto weigh = [=](Floats some) { return exp_negative((some - peak) * (1 / temperature)); };
  constexpr Index kStretch = 64 * kLanes;  // Few enough to add up well in float32.
  double total = 0;
  Index i = 0;
  for (; i + kStretch <= size; i += kStretch) {
    Floats sums{};
    for (Index j = i; j < i + kStretch; j += kLanes) sums += weigh(load(logits + j));
    total += sum_lanes(sums);
  }
  for (; i < size; ++i) total += weigh(splat(logits[i]))[0];

  // Tokens lighter than this cannot add up to the excluded share, so they need no sorting.
  const double light = (1 - top_p) * total / size / 2;
  std::vector<float> heavy = at_least(peak + temperature * std::log(light), logits, size);
  std::make_heap(heavy.begin(), heavy.end());
  float last = peak;
  for (double sum = 0; sum < top_p * total && !heavy.empty(); heavy.pop_back()) {
    std::pop_heap(heavy.begin(), heavy.end());
    sum += weigh(splat(last = heavy.back()))[0];
  }
  return last;
}

}  // namespace

float cutoff(const float* logits, Index size, float peak, float temperature, Index top_k,
             double top_p) {
  if (top_k <= 0 || top_k >= size) {
    return top_p < 1 ? nucleus(logits, size, peak, temperature, top_p) : -kInfinity;
  }
  std::vector<int64_t> places(top_k);
  largest(logits, size, top_k, places.data());
  float least = peak;
  for (const int64_t place : places) least = std::min(least, logits[place]);
  if (top_p >= 1) return least;
  const std::vector<float> kept = at_least(least, logits, size);  // With those that tie.
  return nucleus(kept.data(), kept.size(), peak, temperature, top_p);
}

}  // namespace blockdraft

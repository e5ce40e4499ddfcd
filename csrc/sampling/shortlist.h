// Choosing among a drafter's logits. NumPy could do all of this, but a pass of the model leaves
// its code out of every cache, and a step would spend several percent fetching it again.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

namespace blockdraft {

// The places of the `count` largest values, in no order. NaN counts as the largest.
inline void largest(const float* values, size_t size, size_t count, int64_t* places) {
  const auto key = [&](size_t i) { return std::isnan(values[i]) ? INFINITY : values[i]; };
  // At least `count` values reach the `count`th highest of some groups' peaks, and few more do.
  std::vector<float> peaks(std::min(size, 4 * count), -INFINITY);
  for (size_t start = 0; start < size; start += peaks.size()) {
    const size_t length = std::min(peaks.size(), size - start);
    for (size_t i = 0; i < length; ++i) peaks[i] = std::max(peaks[i], values[start + i]);
  }
  std::nth_element(peaks.begin(), peaks.begin() + count - 1, peaks.end(), std::greater<>());
  const float least = peaks[count - 1];

  std::vector<int64_t> high;
  for (size_t i = 0; i < size; ++i) {
    if (!(values[i] < least)) high.push_back(i);
  }
  std::nth_element(high.begin(), high.begin() + count - 1, high.end(),
                   [&](int64_t a, int64_t b) { return key(a) > key(b); });
  std::copy_n(high.begin(), count, places);
}

// scores[i] += the dot product of `query` and row `places[i]` of `table`.
inline void add_products(const float* table, const float* query, size_t width,
                         const int64_t* places, size_t count, float* scores) {
  constexpr size_t kLanes = 16, kRowsAhead = 4;
  for (size_t i = 0; i < count; ++i) {
    const float* row = table + places[i] * width;
    const float* later = table + places[std::min(i + kRowsAhead, count - 1)] * width;
    float sums[kLanes] = {};
    size_t k = 0;
    for (; k + kLanes <= width; k += kLanes) {
      __builtin_prefetch(later + k);
      for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += row[k + lane] * query[k + lane];
    }
    for (; k < width; ++k) sums[0] += row[k] * query[k];
    for (const float sum : sums) scores[i] += sum;
  }
}

// In place. Returns false if the logits are not finite.
inline bool softmax(std::vector<float>& logits) {
  const float peak = *std::max_element(logits.begin(), logits.end());
  float total = 0;
  for (float& value : logits) total += value = std::exp(value - peak);
  for (float& value : logits) value /= total;
  return std::isfinite(total);
}

}  // namespace blockdraft

// The arrays of a key-value cache, and closing the gaps that rejected guesses leave in them.
#pragma once

#include <algorithm>
#include <vector>

#include "bindings/arrays.h"

namespace blockdraft {

using CacheArray = Dense<nb::ndim<5>>;

inline bool is_half(const CacheArray& array) {
  constexpr nb::dlpack::dtype kHalf{uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  require(array.dtype() == kHalf || array.dtype() == nb::dtype<float>(),
          "a cache must be float32 or float16");
  return array.dtype() == kHalf;
}

// Each head is visited once for all rows, since fetching its lines is the whole cost.
template <class Element>
void move_rows(const CacheArray& keys, const CacheArray& values, Index start,
               const std::vector<Index>& path) {
  const Index blocks = extent(keys, 0), heads = extent(keys, 1) * extent(keys, 2);
  const auto place = [&](const CacheArray& array, Index head, Index slot, Index step) {
    const Index tile = slot / kCacheBlock % blocks * heads + head;
    return static_cast<Element*>(array.data()) + tile * extent(array, 3) * kCacheBlock +
           slot % kCacheBlock * step;
  };
  for (Index head = 0; head < heads; ++head) {
    for (Index depth = 0; depth < Index(path.size()); ++depth) {
      const Index from = start + path[depth], to = start + depth;
      if (from == to) continue;
      Element *source = place(keys, head, from, 1), *target = place(keys, head, to, 1);
      for (Index d = 0; d < extent(keys, 3); ++d) target[d * kCacheBlock] = source[d * kCacheBlock];
      source = place(values, head, from, kCacheBlock),
      target = place(values, head, to, kCacheBlock);
      for (Index c = 0; c < extent(values, 3); c += kCacheBlock) {
        std::copy_n(source + Heads::value_place(0, c), kCacheBlock,
                    target + Heads::value_place(0, c));
      }
    }
  }
}

inline void keep_rows(CacheArray keys, CacheArray values, Index start,
                      const std::vector<Index>& path) {
  require(is_half(keys) == is_half(values) && extent(keys, 0) > 0 &&
              std::equal(keys.shape_ptr(), keys.shape_ptr() + 3, values.shape_ptr()) &&
              extent(values, 3) % kCacheBlock == 0 && extent(keys, 4) == kCacheBlock &&
              extent(values, 4) == kCacheBlock,
          "these are not the keys and values of one cache");
  const auto is_slot = [](Index n) { return n >= 0 && n <= INT32_MAX; };
  require(is_slot(start) && std::all_of(path.begin(), path.end(), is_slot),
          "a row is out of range");
  (is_half(keys) ? move_rows<uint16_t> : move_rows<float>)(keys, values, start, path);
}

}  // namespace blockdraft

// The arrays that Python hands over, and checks on them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "kernels.h"

namespace blockdraft {

namespace nb = nanobind;

template <class... Traits>
using Dense = nb::ndarray<nb::c_contig, nb::device::cpu, Traits...>;
using Vector = Dense<const float, nb::ndim<1>>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Array>
Index extent(const Array& array, size_t axis) {
  return static_cast<Index>(array.shape(axis));
}

}  // namespace blockdraft

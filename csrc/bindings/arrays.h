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
using Packed = Dense<nb::ro, nb::ndim<3>>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <class Array>
Index extent(const Array& array, size_t axis) {
  return static_cast<Index>(array.shape(axis));
}

// NumPy has no bfloat16, so those weights arrive as their bits.
template <class Array>
Format format_of(const Array& weight) {
  constexpr nb::dlpack::dtype kHalf{uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  if (weight.dtype() == nb::dtype<float>()) return Format::kFloat32;
  if (weight.dtype() == kHalf) return Format::kFloat16;
  if (weight.dtype() == nb::dtype<int8_t>()) return Format::kInt8;
  require(weight.dtype() == nb::dtype<uint16_t>(), "an array is of an unknown type");
  return Format::kBfloat16;
}

}  // namespace blockdraft

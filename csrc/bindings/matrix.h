// A weight matrix in the panels of one build of the kernels, on memory that Python owns.
#pragma once

#include <optional>
#include <string_view>

#include "bindings/arrays.h"

namespace blockdraft {

using StoredRows = Dense<const uint8_t, nb::ndim<2>>;

inline const Format& find_format(const Kernels& kernels, std::string_view name) {
  for (Index i = 0; i < kernels.format_count; ++i) {
    if (kernels.formats[i].name == name) return kernels.formats[i];
  }
  throw std::invalid_argument("there is no such format");
}

inline Matrix<const char> checked_rows(const Format& format, const StoredRows& rows, Index width) {
  const Index bytes = extent(rows, 1);
  require(width % format.block_weights == 0 &&
              bytes == width / format.block_weights * format.block_bytes,
          "the rows do not hold that many weights of this format");
  return {reinterpret_cast<const char*>(rows.data()), bytes, bytes};
}

struct PackedMatrix {
  using Panels = Dense<uint8_t, nb::ndim<2>>;

  PackedMatrix(const Kernels& kernels, std::string_view format_name, Index outputs, Index inputs,
               Panels panels, std::optional<Vector> bias)
      : kernels(kernels),
        format(find_format(kernels, format_name)),
        outputs(outputs),
        inputs(inputs),
        panels(panels),
        bias(bias) {
    require(outputs > 0 && inputs > 0 && extent(panels, 0) == ceil_div(outputs, kernels.panel) &&
                extent(panels, 1) == format.panel_bytes(inputs),
            "the panels do not fit a matrix of this shape and format");
    require(!bias || extent(*bias, 0) == extent(panels, 0) * kernels.panel,
            "the bias must fill the panels");
  }

  // Fills whole panels, from the `first` on.
  void pack(Index first, StoredRows stored, Vector importance) {
    const Matrix<const char> rows = checked_rows(format, stored, inputs);
    const Index count = extent(stored, 0) / kernels.panel;
    require(extent(stored, 0) % kernels.panel == 0 && first >= 0 &&
                first <= extent(panels, 0) - count && extent(importance, 0) == inputs,
            "the rows or their importance do not fit the panels");
    const nb::gil_scoped_release release;
    for (Index i = 0; i < count; ++i) {
      format.pack(rows.from(i * kernels.panel), inputs, importance.data(), panel(first + i));
    }
  }

  char* panel(Index index) const {
    return reinterpret_cast<char*>(panels.data()) + index * extent(panels, 1);
  }
  Projection reading(Matrix<const char> x) const {
    return {&format, panel(0), extent(panels, 1), bias ? bias->data() : nullptr, x};
  }

  const Kernels& kernels;
  const Format& format;
  Index outputs, inputs;
  Panels panels;
  std::optional<Vector> bias;
};

inline Matrix<const char> bytes_of(Matrix<const float> x) {
  constexpr Index kSize = sizeof(float);
  return {reinterpret_cast<const char*>(x.data), x.stride * kSize, x.width * kSize};
}

}  // namespace blockdraft

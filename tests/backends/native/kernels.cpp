// Every build of the kernels against scalar arithmetic, without Python, so that it can run on an
// emulated processor. scripts/check-arm builds it.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "runtime/processor.h"

using namespace blockdraft;
using Floats = std::vector<float>;

namespace {

int failures = 0;

void expect(bool holds, const Kernels& kernels, const char* what) {
  if (!holds && failures++ < 20) std::printf("%s: wrong %s\n", kernels.name, what);
}

// Whole numbers within ±127, which every format holds exactly. Each block has a scale of 1.
Floats whole_numbers(Index rows, Index width) {
  static std::mt19937 random;
  Floats values(rows * width);
  for (Index i = 0; i < rows * width; ++i) {
    values[i] = i % width % kQuantBlock ? int(random() % 255) - 127 : 127;
  }
  return values;
}

std::vector<char> pack(const Kernels& kernels, Format format, const Floats& weights, Index width) {
  const Index panel = kernels.panel;
  std::vector<char> packed(4 * panel * round_up(width, kQuantBlock));
  if (format == Format::kInt8) {
    kernels.pack_int8(weights.data(), width, packed.data());
    return packed;
  }
  for (Index column = 0; column < panel; ++column) {
    const Index lane = column % (panel / 2), half = column / (panel / 2);
    const Index alternated = lane / 4 * 8 + half * 4 + lane % 4;
    for (Index k = 0; k < width; ++k) {
      const float value = weights[column * width + k];
      uint32_t bits;
      std::memcpy(&bits, &value, 4);
      const uint16_t narrow =
          value ? (bits >> 16 & 0x8000) | ((bits >> 13 & 0x3ffff) - (112 << 10)) : 0;
      if (format == Format::kFloat32) std::memcpy(&packed[4 * (k * panel + column)], &value, 4);
      if (format == Format::kFloat16) std::memcpy(&packed[2 * (k * panel + column)], &narrow, 2);
      if (format == Format::kBfloat16) {
        std::memcpy(&packed[2 * (k * panel + alternated)], (const char*)&value + 2, 2);
      }
    }
  }
  return packed;
}

void check_linear(const Kernels& kernels, Format format, Index rows, Index width) {
  const Index panel = kernels.panel, blocks = ceil_div(width, kQuantBlock);
  Floats x = whole_numbers(rows, width), weights = whole_numbers(panel, width), out(rows * panel);
  std::vector<QuantizedBlock> quantized(rows * blocks);
  for (Index r = 0; r < rows; ++r) kernels.quantize(&x[r * width], width, &quantized[r * blocks]);
  const std::vector<char> packed = pack(kernels, format, weights, width);
  const Rows inputs{x.data(), width, width}, outputs{out.data(), panel, panel};
  kernels.linear({inputs,
                  outputs,
                  packed.data(),
                  nullptr,
                  format,
                  Epilogue::kStore,
                  {quantized.data(), blocks, blocks}},
                 rows, {0, 1});
  for (Index i = 0; i < rows * panel; ++i) {
    float sum = 0;
    for (Index k = 0; k < width; ++k) sum += inputs[i / panel][k] * weights[i % panel * width + k];
    expect(out[i] == sum, kernels, "product");
  }
}

// One head over a chain, with no rotation.
void check_attention(const Kernels& kernels, Format format, Index rows, Index dim) {
  Floats qkv = whole_numbers(rows, 3 * dim), angles(dim), out(rows * dim);
  for (float& value : qkv) value /= 64;
  std::fill_n(angles.begin(), dim / 2, 1);
  const Heads heads{{qkv.data(), 3 * dim, 3 * dim}, 1, 1, dim, 0};
  Floats keys(round_up(rows, kCacheBlock) * heads.padded_dim()), values(keys.size());
  std::vector<int32_t> parents(rows);
  for (Index row = 0; row < rows; ++row) parents[row] = row - 1;
  const Sequence sequence{keys.data(), values.data(), parents.data(), 1, 0, 0, rows, format};
  kernels.rotate({heads, {angles.data(), 0, dim}, nullptr, nullptr, 0}, sequence, 0, {0, rows});
  const Attention op{heads, {out.data(), dim, dim}, 0, true};
  kernels.attend(op, sequence, 0, {0, rows}, Floats(op.scratch_floats(rows)).data());

  for (Index row = 0; row < rows; ++row) {
    std::vector<double> mixed(dim);
    double total = 0;
    for (Index seen = 0; seen <= row; ++seen) {
      double score = 0;
      for (Index d = 0; d < dim; ++d) score += op.qkv[row][d] * op.qkv[seen][dim + d];
      const double weight = std::exp(score / std::sqrt(dim));
      for (Index d = 0; d < dim; ++d) mixed[d] += weight * op.qkv[seen][2 * dim + d];
      total += weight;
    }
    for (Index d = 0; d < dim; ++d) {
      expect(std::abs(op.out[row][d] - mixed[d] / total) < 1e-5, kernels, "attention");
    }
  }
}

void check_norm(const Kernels& kernels, Index width) {
  Floats x = whole_numbers(1, width), ones(width, 1), out(width);
  kernels.norm({{x.data(), width, width}, {out.data(), width, width}, ones.data(), 0}, {0, 1});
  double squares = 0;
  for (const float value : x) squares += value * value;
  for (Index i = 0; i < width; ++i) {
    expect(std::abs(out[i] - x[i] / std::sqrt(squares / width)) < 1e-5, kernels, "norm");
  }
}

void check_ceilings(const Kernels& kernels, Index panels) {
  const Index panel = kernels.panel;
  Floats estimates = whole_numbers(panels, panel), spreads = whole_numbers(panels, panel),
         out(panels);
  kernels.ceilings(estimates.data(), spreads.data(), -2, panels, out.data());
  for (Index index = 0; index < panels; ++index) {
    float peak = -INFINITY;
    for (Index i = index * panel; i < (index + 1) * panel; ++i) {
      peak = std::max(peak, estimates[i] - 2 * spreads[i]);
    }
    expect(out[index] == peak, kernels, "ceiling");
  }
}

}  // namespace

int main() {
  for (const Kernels* kernels : supported_kernels()) {
    for (Index rows = 1; rows < 110; rows += 1 + rows / 12 * 9) {
      for (const Format format :
           {Format::kFloat32, Format::kFloat16, Format::kBfloat16, Format::kInt8}) {
        check_linear(*kernels, format, rows, 1 + 7 * rows);
      }
      check_attention(*kernels, Format::kFloat32, rows, 38);
      check_attention(*kernels, Format::kFloat16, rows, 64);
      check_norm(*kernels, rows);
      check_ceilings(*kernels, rows);
    }
    std::printf("checked the %s kernels\n", kernels->name);
  }
  return failures > 0;
}

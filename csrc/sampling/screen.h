// The largest output of a linear layer, exactly, from int8 estimates and a few exact panels.
//
// A weight w is stored as a byte times its block's scale s, and an input x is rounded by dx. So an
// estimate is off by at most the sum of s * (|x| / 2 + 127 * |dx|) over the inputs. By the
// Cauchy-Schwarz inequality over the blocks, that is at most the output's `spread`, the norm of its
// scales, times the input's `reach`. An output further than that below the best one cannot win.
#pragma once

#include <vector>

#include "bindings/matrix.h"

namespace blockdraft {

class Screen {
 public:
  // Two packings of one matrix: in floating point, and in int8.
  Screen(const PackedMatrix& exact, const PackedMatrix& coarse);

  // The first largest output for `x`, or -1 if it is not finite or any output is NaN.
  // `estimates` is the product of `x` and the coarse matrix.
  Index argmax(Vector x, Vector estimates) const;

 private:
  float reach(const float* x) const;

  const Kernels& kernels_;
  const Format& coarse_;
  PackedMatrix exact_;
  Index inputs_, blocks_, panels_;
  std::vector<float> spreads_;
  float widest_spread_ = 0;
};

}  // namespace blockdraft

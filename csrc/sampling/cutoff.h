// Where top-k and top-p cut the logits off.
#pragma once

#include "kernels.h"

namespace blockdraft {

// The lowest logit that survives top-k (unless it is 0) and then top-p. `peak` is the highest.
float cutoff(const float* logits, Index size, float peak, float temperature, Index top_k,
             double top_p);

}  // namespace blockdraft

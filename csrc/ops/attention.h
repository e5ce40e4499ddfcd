// Attention over a cache whose newest slots may form a tree.
//
// A row must get the same bits as if its ancestors alone followed the committed slots. Scores
// are independent of one another. Values are added in slot order, where a hidden slot adds an
// exact zero. The softmax denominator is summed in lanes chosen by position, not by slot.
#pragma once

#include "simd/tile.h"

namespace blockdraft {
namespace {

// Hides from one row's scores, over `slots`, what that row may not see.
void mask_scores(const Attention& op, const Sequence& sequence, Index row, Range slots,
                 float* scores) {
  const auto hide = [&](Index begin, Index end) {
    for (Index slot = max(begin, slots.begin); slot < min(end, slots.end); ++slot) {
      scores[slot] = -kInfinity;
    }
  };
  const Index start = sequence.start, window = op.window ? op.window : start + sequence.rows;
  if (!op.causal) {
    hide(0, start + row - window + 1);
    hide(start + min(sequence.rows, row + window), slots.end);
    return;
  }
  Index distance = 0, hidden_end = slots.end;
  for (Index node = row; node >= 0 && distance < window;
       node = sequence.parents[node], ++distance) {
    hide(start + node + 1, hidden_end);
    hidden_end = start + node;
  }
  hide(start, hidden_end);
  hide(0, start - (window - distance));
}

// Turns one row's masked scores into unnormalised weights, and returns their sum.
float exponentiate(const Attention& op, const Sequence& sequence, Index row, Range slots,
                   float sink, float* scores) {
  Floats peaks = splat(sink);
  for (Index s = slots.begin; s < slots.end; s += kLanes) peaks = max(peaks, load(scores + s));
  const float peak = max_lanes(peaks);
  for (Index s = slots.begin; s < slots.end; s += kLanes) {
    store(scores + s, exp_negative(load(scores + s) - peak));
  }

  // Slot and position agree in the committed part, in a block, and along an opening chain.
  Index chain = 0;
  while (chain <= row && sequence.parents[chain] == chain - 1) ++chain;
  const Index aligned = op.causal && chain <= row ? sequence.start + chain : slots.end;
  Floats sums{};
  Index slot = slots.begin;
  for (; slot + kLanes <= aligned; slot += kLanes) sums += load(scores + slot);
  for (; slot < aligned; ++slot) sums[slot % kLanes] += scores[slot];
  for (; slot < slots.end && slot <= sequence.start + row; ++slot) {
    if (scores[slot] == 0) continue;
    Index position = sequence.start - 1;
    for (Index node = slot - sequence.start; node >= 0; node = sequence.parents[node]) ++position;
    sums[position % kLanes] += scores[slot];
  }
  return sum_lanes(sums) + exp_negative(splat(sink - peak))[0];
}

template <class Line>
void attend_batch(const Attention& op, const Sequence& sequence, Index kv_head, Range queries,
                  float* scratch) {
  using Element = typename Line::Element;
  const Index group = op.heads / op.kv_heads, count = queries.size();
  const Index dim = op.head_dim, padded = op.padded_dim();
  const Index used = sequence.start + (op.causal ? (queries.end - 1) / group + 1 : sequence.rows);
  const Index oldest = op.window ? max(0, sequence.start - op.window + 1) : 0;
  const Range blocks{oldest / kCacheBlock, ceil_div(used, kCacheBlock)};
  const Range slots{blocks.begin * kCacheBlock, blocks.end * kCacheBlock};
  const Rows q{scratch, padded, dim}, mixed{q[count], padded, dim};
  const Rows scores{mixed[count], slots.end, slots.end};
  const auto row_of = [&](Index i) { return (queries.begin + i) / group; };
  const auto head_of = [&](Index i) { return kv_head * group + (queries.begin + i) % group; };
  const auto head_in = [&](Rows rows, Index i) {
    return rows[sequence.first_row + row_of(i)] + head_of(i) * dim;
  };
  const auto address = [](const Element* data) { return reinterpret_cast<uintptr_t>(data); };

  for (Index i = 0; i < count; ++i) {
    const float* query = head_in(op.qkv, i);
    for (Index d = 0; d < dim; ++d) q[i][d] = query[d] * op.scale;
    __builtin_memset(mixed[i], 0, padded * sizeof(float));
    __builtin_memset(scores[i] + slots.begin, 0, slots.size() * sizeof(float));
  }
  for (Index block = blocks.begin; block < blocks.end; ++block) {
    const Element* keys = op.keys<Element>(sequence, block, kv_head);
    const Element* next = block + 1 < blocks.end
                              ? op.keys<Element>(sequence, block + 1, kv_head)
                              : op.values<Element>(sequence, blocks.begin, kv_head);
    for (Index c = 0; c < kCacheBlock && block * kCacheBlock + c < used; c += kPanel) {
      const Rows sums{scores.data + block * kCacheBlock + c, scores.stride, kPanel};
      multiply_panel<Floating<Line, kCacheBlock>>(q, count, keys + c, 0, sums,
                                                  address(next + c * dim));
    }
  }

  float totals[kQueryBatch];
  for (Index i = 0; i < count; ++i) {
    for (Index s = slots.begin; op.cap && s < slots.end; s += kLanes) {
      store(scores[i] + s, soft_cap(load(scores[i] + s), op.cap));
    }
    mask_scores(op, sequence, row_of(i), slots, scores[i]);
    const float sink = op.sinks ? op.sinks[head_of(i)] : -kInfinity;
    totals[i] = exponentiate(op, sequence, row_of(i), slots, sink, scores[i]);
  }

  for (Index block = blocks.begin; block < blocks.end; ++block) {
    const Element* values = op.values<Element>(sequence, block, kv_head);
    const Element* next = op.values<Element>(sequence, min(block + 1, blocks.end - 1), kv_head);
    const Index first = block * kCacheBlock;
    const Rows weights{scores.data + first, scores.stride, min(kCacheBlock, used - first)};
    for (Index c = 0; c < dim; c += kPanel) {
      const Rows sums{mixed.data + c, padded, kPanel};
      multiply_panel<Floating<Line, 0>>(weights, count, values + c, padded, sums,
                                        address(next + c * kCacheBlock));
    }
  }
  for (Index i = 0; i < count; ++i) {
    float* out = head_in(op.out, i);
    const float share = 1.f / totals[i];
    for (Index d = 0; d < dim; ++d) out[d] = mixed[i][d] * share;
  }
}

void attend(const Attention& op, const Sequence& sequence, Index kv_head, Range queries,
            float* scratch) {
  const auto run = sequence.half ? attend_batch<Float16> : attend_batch<Float32>;
  const Index batches = ceil_div(queries.size(), kQueryBatch);
  for (Index batch = 0; batch < batches; ++batch) {
    run(op, sequence, kv_head, queries.part(batch, batches), scratch);
  }
}

}  // namespace
}  // namespace blockdraft

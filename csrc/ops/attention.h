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
class Attender {
 public:
  Attender(const Attention& op, const QueryBatch& batch)
      : op_(op),
        batch_(batch),
        sequence_(batch.sequence),
        group_(op.heads / op.kv_heads),
        count_(batch.queries.size()),
        used_(sequence_.start + (op.causal ? row_of(count_ - 1) + 1 : sequence_.rows)),
        blocks_{op.window ? max(0, sequence_.start - op.window + 1) / kCacheBlock : 0,
                ceil_div(used_, kCacheBlock)},
        // A row's weights are followed by their sum.
        scores_{batch.scores, (blocks_.end + 1) * kCacheBlock, blocks_.end * kCacheBlock} {}

  void run(Step step, Index part, Index parts, float* scratch) const {
    const Rows own{scratch, op_.padded_dim(), op_.head_dim};
    if (step == Step::kScores) score(blocks_.part(part, parts), own);
    if (step == Step::kSoftmax) weigh(Range{0, count_}.part(part, parts));
    if (step == Step::kValues) mix(Range{0, op_.strips()}.part(part, parts), own);
  }

 private:
  using Element = typename Line::Element;
  using Product = Floating<Line, kCacheBlock>;

  void score(Range blocks, Rows queries) const {
    const Index dim = op_.head_dim;
    for (Index i = 0; i < count_; ++i) {
      const float* query = head_in(op_.qkv, i);
      for (Index d = 0; d < dim; ++d) queries[i][d] = query[d] * op_.scale;
      __builtin_memset(scores_[i] + blocks.begin * kCacheBlock, 0,
                       blocks.size() * kCacheBlock * sizeof(float));
    }
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Element* next = block + 1 < blocks.end ? keys(block + 1) : values(blocks_.begin);
      for (Index c = 0; c < kCacheBlock && block * kCacheBlock + c < used_; c += kPanel) {
        const Rows sums{scores_.data + block * kCacheBlock + c, scores_.stride, kPanel};
        multiply_panel<Product>(queries, count_, keys(block) + c, sums, address(next + c * dim));
      }
    }
  }

  void weigh(Range queries) const {
    const Range slots{blocks_.begin * kCacheBlock, scores_.width};
    for (Index i = queries.begin; i < queries.end; ++i) {
      float* scores = scores_[i];
      for (Index s = slots.begin; op_.cap && s < slots.end; s += kLanes) {
        store(scores + s, soft_cap(load(scores + s), op_.cap));
      }
      mask_scores(op_, sequence_, row_of(i), slots, scores);
      const float sink = op_.sinks ? op_.sinks[head_of(i)] : -kInfinity;
      scores[slots.end] = exponentiate(op_, sequence_, row_of(i), slots, sink, scores);
    }
  }

  void mix(Range strips, Rows mixed) const {
    const Range columns{strips.begin * kCacheBlock, min(strips.end * kCacheBlock, op_.head_dim)};
    __builtin_memset(mixed.data, 0, count_ * mixed.stride * sizeof(float));
    for (Index block = blocks_.begin; block < blocks_.end; ++block) {
      const Element *own = values(block), *next = values(min(block + 1, blocks_.end - 1));
      const Index first = block * kCacheBlock;
      const Rows weights{scores_.data + first, scores_.stride, min(kCacheBlock, used_ - first)};
      for (Index c = columns.begin; c < columns.end; c += kPanel) {
        multiply_panel<Product>(weights, count_, own + Heads::value_place(0, c),
                                {mixed.data + c, mixed.stride, kPanel},
                                address(next + c * kCacheBlock));
      }
    }
    for (Index i = 0; i < count_; ++i) {
      float* out = head_in(op_.out, i);
      const float share = 1.f / scores_[i][scores_.width];
      for (Index c = columns.begin; c < columns.end; ++c) out[c] = mixed[i][c] * share;
    }
  }

  Index row_of(Index i) const { return (batch_.queries.begin + i) / group_; }
  Index head_of(Index i) const {
    return batch_.kv_head * group_ + (batch_.queries.begin + i) % group_;
  }
  float* head_in(Rows rows, Index i) const {
    return rows[sequence_.first_row + row_of(i)] + head_of(i) * op_.head_dim;
  }
  const Element* keys(Index block) const {
    return op_.keys<Element>(sequence_, block, batch_.kv_head);
  }
  const Element* values(Index block) const {
    return op_.values<Element>(sequence_, block, batch_.kv_head);
  }
  static uintptr_t address(const Element* data) { return reinterpret_cast<uintptr_t>(data); }

  const Attention& op_;
  const QueryBatch& batch_;
  const Sequence& sequence_;
  const Index group_, count_, used_;
  const Range blocks_;
  const Rows scores_;
};

void attend(const Attention& op, const QueryBatch& batch, Step step, Index part, Index parts,
            float* scratch) {
  if (batch.sequence.half) return Attender<Float16>(op, batch).run(step, part, parts, scratch);
  Attender<Float32>(op, batch).run(step, part, parts, scratch);
}

}  // namespace
}  // namespace blockdraft

// Layers whose memory is a state rather than a cache, over rows that may form a tree.
//
// Rows that are certain to be kept update the state in place. The others leave it alone and log
// what they would change, and the next pass first replays the log of those that were accepted. A
// replay does the same arithmetic as an update, so a row gets the same bits either way.
#pragma once

#include "simd/simd.h"

namespace blockdraft {
namespace {

// The state is the last `taps - 1` inputs, the oldest first.
void filter(const Filter& op, const Recurrence& sequence, Range channels) {
  const Index width = op.x.width, past = op.taps - 1, bytes = channels.size() * sizeof(float);
  const Rows history{sequence.state + op.state_offset + channels.begin, width, channels.size()};
  const auto logged = [&](Index i) { return sequence.log[i] + op.log_offset + channels.begin; };
  const auto input = [&](Index row) { return op.x[sequence.first_row + row] + channels.begin; };
  const auto remember = [&](const float* newest) {
    for (Index i = 0; i < past; ++i) {
      __builtin_memcpy(history[i], i + 1 < past ? history[i + 1] : newest, bytes);
    }
  };

  for (Index i = 0; i < sequence.accepted_count; ++i) remember(logged(sequence.accepted[i]));
  for (Index row = 0; row < sequence.rows; ++row) {
    float* out = op.out[sequence.first_row + row] + channels.begin;
    for (Index c = 0; c < channels.size(); ++c) out[c] = op.bias ? op.bias[channels.begin + c] : 0;
    // A negative node counts back into the history.
    for (Index tap = past, node = row; tap >= 0; --tap) {
      const float* x = node >= 0 ? input(node) : history[past + node];
      const float* weights = op.weights + tap * width + channels.begin;
      for (Index c = 0; c < channels.size(); ++c) out[c] += weights[c] * x[c];
      node = node >= 0 ? sequence.parents[node] : node - 1;
    }
  }
  for (Index row = max(0, sequence.kept - past); row < sequence.kept; ++row) remember(input(row));
  for (Index row = sequence.kept; row < sequence.rows; ++row) {
    __builtin_memcpy(logged(row - sequence.kept), input(row), bytes);
  }
}

// One head of a gated delta net. Its state maps keys to values, and its columns are independent,
// so they lie in strips, each of which stays in L1 while it goes through all the rows.
class DeltaHead {
 public:
  DeltaHead(const Delta& op, const Recurrence& sequence, Index head, float* scratch)
      : op_(op),
        sequence_(sequence),
        head_(head),
        dim_(op.key_dim),
        steps_{scratch, 2 * dim_ + 2, 2 * dim_ + 2},
        strips_{steps_[sequence.rows], dim_ * kStateStrip, dim_ * kStateStrip} {}

  void run() {
    for (Index column = 0; column < op_.value_dim; column += kStateStrip) {
      for (Index i = 0; i < sequence_.accepted_count; ++i) {
        const float* entry = logged(sequence_.accepted[i]);
        update(stored(column), stored(column), entry, entry[dim_], entry + dim_ + 1 + column,
               entry);
      }
    }
    for (Index row = 0; row < sequence_.rows; ++row) prepare(row);
    for (Index column = 0; column < op_.value_dim; column += kStateStrip) scan(column);
  }

 private:
  static constexpr Index kVectors = kStateStrip / kLanes;
  struct Strip {
    Floats vectors[kVectors];
  };

  float* stored(Index column) const {
    return sequence_.state + op_.state_offset + (head_ * op_.padded_dim() + column) * dim_;
  }
  // The key, the decay, and the change in the values.
  float* logged(Index i) const {
    return sequence_.log[i] + op_.log_offset + head_ * op_.log_floats();
  }

  // A step is the key, the decay, the strength and the query.
  void prepare(Index index) {
    const Index row = sequence_.first_row + index;
    const Index key_head = op_.tiled ? head_ % op_.key_heads : head_ / (op_.heads / op_.key_heads);
    float* step = steps_[index];
    const auto unit = [&](const float* x, float length, float* out) {
      float squares = 1e-6f;
      for (Index i = 0; i < dim_; ++i) squares += x[i] * x[i];
      const float scale = length / __builtin_sqrtf(squares);
      for (Index i = 0; i < dim_; ++i) out[i] = x[i] * scale;
    };
    unit(op_.qkv[row] + (op_.key_heads + key_head) * dim_, 1, step);
    unit(op_.qkv[row] + key_head * dim_, 1 / __builtin_sqrtf(dim_), step + dim_ + 2);
    const float time = op_.gates[row][op_.heads + head_] + op_.time_biases[head_];
    const float softplus = time > 20 ? time : __builtin_log1pf(__builtin_expf(time));
    step[dim_] = exp_negative(splat(-op_.rates[head_] * softplus))[0];
    step[dim_ + 1] = gated(splat(1), splat(op_.gates[row][head_]))[0];
    if (index < sequence_.kept) return;
    __builtin_memcpy(logged(index - sequence_.kept), step, (dim_ + 1) * sizeof(float));
  }

  void scan(Index column) {
    const Index count = min(kStateStrip, op_.value_dim - column), kept = sequence_.kept;
    const Index offset = head_ * op_.value_dim + column;
    for (Index index = 0; index < sequence_.rows; ++index) {
      const Index row = sequence_.first_row + index, parent = sequence_.parents[index];
      const float* before = parent < kept ? stored(column) : strips_[parent - kept];
      float* after = index < kept ? stored(column) : strips_[index - kept];
      const float *step = steps_[index], decay = step[dim_], strength = step[dim_ + 1];

      float change[kStateStrip] = {};
      const float* values = op_.qkv[row] + 2 * op_.key_heads * dim_ + offset;
      __builtin_memcpy(change, values, count * sizeof(float));
      const Strip recalled = recall(before, step);
      for (Index v = 0; v < kVectors; ++v) {
        store(change + v * kLanes,
              (load(change + v * kLanes) - decay * recalled.vectors[v]) * strength);
      }
      const Strip result = update(before, after, step, decay, change, step + dim_ + 2);
      __builtin_memcpy(op_.out[row] + offset, &result, count * sizeof(float));
      if (index < kept) continue;
      __builtin_memcpy(logged(index - kept) + dim_ + 1 + column, change, sizeof change);
    }
  }

  Strip recall(const float* state, const float* key) const {
    Strip sums{};
    for (Index i = 0; i < dim_; ++i, state += kStateStrip) {
      for (Index v = 0; v < kVectors; ++v) {
        sums.vectors[v] = multiply_add(load(state + v * kLanes), splat(key[i]), sums.vectors[v]);
      }
    }
    return sums;
  }

  // after = decay * before + key x change. Returns what `query` then recalls.
  Strip update(const float* before, float* after, const float* key, float decay,
               const float* change, const float* query) const {
    const Strip changes = load<Strip>(change);
    Strip sums{};
    for (Index i = 0; i < dim_; ++i, before += kStateStrip, after += kStateStrip) {
      const Floats k = splat(key[i]), q = splat(query[i]);
      for (Index v = 0; v < kVectors; ++v) {
        const Floats state = multiply_add(k, changes.vectors[v], decay * load(before + v * kLanes));
        store(after + v * kLanes, state);
        sums.vectors[v] = multiply_add(state, q, sums.vectors[v]);
      }
    }
    return sums;
  }

  const Delta& op_;
  const Recurrence& sequence_;
  const Index head_, dim_;
  const Rows steps_, strips_;
};

void delta(const Delta& op, const Recurrence& sequence, Index head, float* scratch) {
  DeltaHead(op, sequence, head, scratch).run();
}

}  // namespace
}  // namespace blockdraft

// Recording attention, and sharing it among threads so that keys and values are read once.
#include <algorithm>

#include "runtime/program.h"

namespace blockdraft {
namespace {

constexpr Index kSlotsPerTask = 256;
constexpr std::pair<Step, const char*> kSteps[] = {{Step::kScores, "attention's scores"},
                                                   {Step::kSoftmax, "attention's softmax"},
                                                   {Step::kValues, "attention's values"}};

// The queries of a pass, numbered by sequence, then by key-value head, then by row.
class Queries {
 public:
  Queries(const Attention& op, const std::vector<Sequence>& sequences)
      : op_(op), sequences_(sequences) {
    for (const Sequence& sequence : sequences) {
      count_ += sequence.rows * op.heads;
      batches_ += op.kv_heads * ceil_div(per_head(sequence), kQueryBatch);
      const Index slots = sequence.start + sequence.rows;
      slots_ = std::max(slots_, op.window ? std::min(slots, op.window) : slots);
    }
  }

  Range all() const { return {0, count_}; }
  Index batches() const { return batches_; }

  // Where there are threads to spare, several work on each batch, step by step.
  Index threads_per_batch(Index threads) const {
    return std::max<Index>(1, std::min(threads / batches_, slots_ / kSlotsPerTask));
  }

  template <class Visit>
  void for_each_batch(Range queries, Visit visit) const {
    for_each_sequence(sequences_, queries, op_.heads, [&](const Sequence& sequence, Range piece) {
      const Index size = per_head(sequence);
      for (Index head = piece.begin / size; head * size < piece.end; ++head) {
        const Range own = piece.within(head * size, size);
        const Index count = ceil_div(own.size(), kQueryBatch);
        for (Index i = 0; i < count; ++i) visit(QueryBatch{sequence, head, own.part(i, count), {}});
      }
    });
  }

 private:
  Index per_head(const Sequence& sequence) const {
    return sequence.rows * op_.heads / op_.kv_heads;
  }

  const Attention& op_;
  const std::vector<Sequence>& sequences_;
  Index count_ = 0, batches_ = 0, slots_ = 0;
};

}  // namespace

Heads Program::bind_heads(const Buffer& qkv, CachePlace place) {
  const auto [cache, layer, kv_heads, head_dim] = place;
  const Rows rows = bind(qkv);
  require(head_dim > 0 && rows.width % head_dim == 0 && kv_heads > 0 &&
              kv_heads <= rows.width / head_dim / 2,
          "qkv does not hold whole heads");
  require(cache >= 0 && layer >= 0, "the cache or the layer is negative");
  const Heads heads{rows, rows.width / head_dim - 2 * kv_heads, kv_heads, head_dim, layer};
  Heads& known = caches_.try_emplace(cache, CacheUse{heads}).first->second.heads;
  require(known.kv_heads == kv_heads && known.head_dim == head_dim,
          "all layers of a cache must have the same shape");
  known.layer = std::max(known.layer, layer);
  needs_sequences_ = true;
  return heads;
}

void Program::rotate(Buffer qkv, CachePlace place, std::optional<Buffer> angles,
                     std::optional<Buffer> query_scales, std::optional<Vector> q_norm,
                     std::optional<Vector> k_norm, float eps, bool caches) {
  const Heads heads = bind_heads(qkv, place);
  const Index cache = std::get<0>(place), kv_heads = heads.kv_heads, dim = heads.head_dim;
  const Rotation op{heads,
                    angles ? bind(*angles) : Rows{},
                    query_scales ? bind(*query_scales) : Rows{},
                    bind(q_norm, dim),
                    bind(k_norm, dim),
                    eps,
                    caches};
  require(op.angles.width % 2 == 0 && op.angles.width <= dim, "the angles do not fit a head");
  // A unit is one head over many rows. Neighbouring rows' keys share cache lines, for which
  // threads would otherwise fight.
  operations_.push_back(
      {"rotate",
       [=](const Pass& pass) { return Phase{kv_heads * ceil_div(pass.rows, kCacheBlock), 1}; },
       [op, cache, kernel = kernels_.rotate](const Pass& pass, Range units, Index) {
         const Index parts = ceil_div(pass.rows, kCacheBlock);
         for (Index unit = units.begin; unit < units.end; ++unit) {
           const Range rows = Range{0, pass.rows}.part(unit % parts, parts);
           for_each_sequence(pass.sequences[cache], rows, 1,
                             [&](const Sequence& sequence, Range piece) {
                               kernel(op, sequence, unit / parts, piece);
                             });
         }
       }});
}

void Program::attend(Buffer qkv, CachePlace place, Buffer out, Index window, bool causal,
                     float scale, float cap, std::optional<Vector> sinks) {
  const Heads heads = bind_heads(qkv, place);
  const Attention op{heads, bind(out), window, causal, scale, cap, bind(sinks, heads.heads)};
  require(op.out.width == op.heads * op.head_dim, "the output does not hold the query heads");
  require(op.heads % op.kv_heads == 0, "query heads must be a multiple of key-value heads");
  require(window >= 0 && window <= INT32_MAX, "the window is out of range");
  const Index cache = std::get<0>(place);
  caches_[cache].reach = std::max<Index>(caches_[cache].reach, window ? window : INT32_MAX);
  record_whole_batches(op, cache);
  for (const auto& [step, name] : kSteps) record_shared_batches(op, cache, step, name);
}

// A unit is a query.
void Program::record_whole_batches(const Attention& op, Index cache) {
  operations_.push_back(
      {"attention",
       [=](const Pass& pass) {
         const Queries queries(op, pass.sequences[cache]);
         const Index count = queries.all().size();
         return Phase{queries.threads_per_batch(pass.threads) == 1 ? count : 0,
                      count / queries.batches()};
       },
       [=, kernel = kernels_.attend](const Pass& pass, Range units, Index thread) {
         Queries(op, pass.sequences[cache]).for_each_batch(units, [&](QueryBatch batch) {
           batch.scores = pass.scores[thread];
           for (const auto& each : kSteps)
             kernel(op, batch, each.first, 0, 1, pass.scratch[thread]);
         });
       }});
}

// A unit is one part of a batch.
void Program::record_shared_batches(const Attention& op, Index cache, Step step, const char* name) {
  const Index most = step == Step::kValues    ? op.strips()
                     : step == Step::kSoftmax ? op.heads / op.kv_heads
                                              : INT32_MAX;
  operations_.push_back(
      {name,
       [=](const Pass& pass) {
         const Queries queries(op, pass.sequences[cache]);
         const Index threads = queries.threads_per_batch(pass.threads);
         return Phase{threads == 1 ? 0 : queries.batches() * std::min(threads, most), 1};
       },
       [=, kernel = kernels_.attend](const Pass& pass, Range units, Index thread) {
         const Queries queries(op, pass.sequences[cache]);
         const Index parts = std::min(queries.threads_per_batch(pass.threads), most);
         Index number = 0;
         queries.for_each_batch(queries.all(), [&](QueryBatch batch) {
           batch.scores = pass.scores[number];
           const Range own = units.within(number++ * parts, parts);
           for (Index part = own.begin; part < own.end; ++part) {
             kernel(op, batch, step, part, parts, pass.scratch[thread]);
           }
         });
       }});
}

}  // namespace blockdraft

#include "runtime/program.h"

#include <algorithm>

namespace blockdraft {
namespace {

constexpr Index kRowsPerTask = 8;
constexpr Index kActivationsPerTask = 1 << 12;
constexpr Index kWeightsPerTask = 1 << 16;
constexpr Index kMostRounds = 5;

// Threads take tasks in rounds. Each round has half of what is left, so a fast thread can relieve
// a slow one, and nobody waits long for the last task.
Range task_units(Index units, Index task, Index tasks, Index threads) {
  if (tasks <= threads) return Range{0, units}.part(task, tasks);
  const Index round = task / threads, last = tasks / threads - 1;
  const Index end = round == last ? units : units - (units >> (round + 1));
  return Range{units - (units >> round), end}.part(task % threads, threads);
}

Index count_tasks(Index units, Index smallest, Index threads) {
  Index rounds = 1;
  while (rounds < kMostRounds && units >> rounds >= smallest * threads) ++rounds;
  return std::min(units, rounds * threads);
}

bool is_half(const CacheArray& array) {
  constexpr nb::dlpack::dtype kHalf{uint8_t(nb::dlpack::dtype_code::Float), 16, 1};
  require(array.dtype() == kHalf || array.dtype() == nb::dtype<float>(),
          "a cache must be float32 or float16");
  return array.dtype() == kHalf;
}

// Cuts a range of units where they pass from one sequence to the next, given the units in a
// row, and visits each piece in the sequence's own numbering.
template <class Visit>
void for_each_sequence(const std::vector<Sequence>& sequences, Range units, Index per_row,
                       Visit visit) {
  for (const Sequence& sequence : sequences) {
    const Range piece = units.within(sequence.first_row * per_row, sequence.rows * per_row);
    if (piece.size() > 0) visit(sequence, piece);
  }
}

}  // namespace

Program::Program(const Kernels& kernels, std::shared_ptr<Pool> pool)
    : kernels_(kernels), pool_(std::move(pool)) {}

Rows Program::bind(const Buffer& buffer) {
  require(buffer.size() > 0, "a buffer is empty");
  require(buffer.stride(1) == 1 || buffer.shape(1) == 1, "a buffer's rows must be contiguous");
  max_rows_ = std::min(max_rows_, extent(buffer, 0));
  arrays_.emplace_back(buffer);
  return {buffer.data(), buffer.stride(0), extent(buffer, 1)};
}

const float* Program::bind(const std::optional<Vector>& vector, Index size) {
  if (!vector) return nullptr;
  require(extent(*vector, 0) == size, "a weight vector has the wrong length");
  arrays_.emplace_back(*vector);
  return vector->data();
}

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

Projection Program::bind(const PackedMatrix& matrix, Rows x, Inputs& known, Index copies) {
  require(&matrix.kernels == &kernels_, "the weights are packed for other kernels");
  require(matrix.inputs == x.width, "the weights do not match the input's width");
  arrays_.emplace_back(matrix.panels);
  if (matrix.bias) arrays_.emplace_back(*matrix.bias);
  const Quantize quantize = matrix.format.quantize_inputs;
  if (!quantize) return matrix.reading(bytes_of(x));
  if (!known.count(quantize)) {
    const Index bytes = ceil_div(x.width, kQuantBlock) * matrix.format.input_block_bytes;
    const auto memory =
        quantized_.try_emplace({quantize, x.width, copies}, max_rows_ * copies * bytes);
    const Matrix<char> out{memory.first->second.data(), bytes, bytes};
    known[quantize] = out;
    for_each_row(ceil_div(kActivationsPerTask, copies * x.width), [=](Index row) {
      for (Index i = row * copies; i < (row + 1) * copies; ++i) quantize(x[i], x.width, out[i]);
    });
  }
  return matrix.reading(known[quantize]);
}

Index Program::panels_per_task(Index width) const {
  return ceil_div(kWeightsPerTask, kernels_.panel * width);
}

void Program::linear(Buffer x, const std::vector<PackedMatrix>& weights, Buffer out,
                     Epilogue epilogue, float scale, float cap) {
  const Rows from = bind(x), to = bind(out);
  const bool gated = epilogue > Epilogue::kAdd;
  require(!gated || (weights.size() == 2 && weights[0].outputs == weights[1].outputs),
          "a gate needs one matrix of its own shape");
  Inputs inputs;
  std::vector<Linear> parts;
  Projection gate{};
  Index outputs = 0, panels = 0;
  for (const PackedMatrix& weight : weights) {
    const Projection projection = bind(weight, from, inputs);
    if (gated && !gate.format) {
      gate = projection;
      continue;
    }
    require(weight.outputs <= to.width - outputs, "the weights are wider than the output");
    const Rows columns{to.data + outputs, to.stride, weight.outputs};
    parts.push_back({projection, gate, columns, epilogue, scale, cap});
    outputs += weight.outputs;
    panels += extent(weight.panels, 0);
  }
  require(outputs == to.width, "the weights are narrower than the output");
  // A unit is a panel, numbered through all the parts.
  operations_.push_back({[=](const Pass&) { return panels; }, panels_per_task(from.width),
                         [parts, &kernels = kernels_](const Pass& pass, Range units, float*) {
                           Index first = 0;
                           for (const Linear& part : parts) {
                             const Index count = ceil_div(part.out.width, kernels.panel);
                             if (const Range own = units.within(first, count); own.size() > 0) {
                               kernels.linear(part, pass.rows, own);
                             }
                             first += count;
                           }
                         }});
}

void Program::norm(Buffer x, Vector weight, float eps, Buffer out, Epilogue epilogue) {
  const Index size = extent(weight, 0);
  require(size > 0 && extent(x, 1) % size == 0, "the weights do not divide the row");
  const Norm op{bind(x), bind(out), bind(weight, size), size, eps, epilogue};
  require(epilogue <= Epilogue::kAdd, "a norm stores or adds");
  require(op.x.width == op.out.width, "input and output differ in width");
  operations_.push_back(
      {[](const Pass& pass) { return pass.rows; }, kRowsPerTask,
       [op, kernel = kernels_.norm](const Pass&, Range rows, float*) { kernel(op, rows); }});
}

void Program::gate(Buffer x, Buffer gate, Buffer out, Activation activation, Epilogue epilogue) {
  const Gating op{bind(x), bind(gate), bind(out), activation, epilogue};
  require(epilogue <= Epilogue::kAdd, "a gate stores or adds");
  require(op.x.width == op.out.width && (op.gate.width == op.x.width || op.gate.width == 1),
          "input, gate and output differ in width");
  for_each_row(ceil_div(kActivationsPerTask, op.x.width),
               [op, kernel = kernels_.gate](Index row) { kernel(op, row); });
}

void Program::copy(Buffer x, Buffer out) {
  const Rows from = bind(x), to = bind(out);
  require(from.width == to.width, "input and output differ in width");
  for_each_row(kRowsPerTask, [=](Index row) { std::copy_n(from[row], from.width, to[row]); });
}

void Program::convolve(Buffer x, Dense<const float, nb::ndim<2>> base, Buffer delta, Buffer out,
                       Epilogue epilogue) {
  Convolution op{bind(x), bind(out), bind(delta), base.data(), extent(base, 0), 0, epilogue};
  require(epilogue <= Epilogue::kAdd, "a convolution stores or adds");
  require(op.x.width == op.out.width && op.x.width == extent(base, 1),
          "input, kernel and output differ in width");
  require(
      op.taps > 0 && op.delta.width % op.taps == 0 && op.x.width % (op.delta.width / op.taps) == 0,
      "delta does not hold whole groups for each tap");
  op.group = op.x.width / (op.delta.width / op.taps);
  arrays_.emplace_back(base);
  needs_sequences_ = true;
  operations_.push_back({[](const Pass& pass) { return pass.rows; }, kRowsPerTask,
                         [op, kernel = kernels_.convolve](const Pass& pass, Range rows, float*) {
                           for_each_sequence(pass.sequences[0], rows, 1,
                                             [&](const Sequence& sequence, Range piece) {
                                               for (Index row = piece.begin; row < piece.end; ++row)
                                                 kernel(op, sequence, row);
                                             });
                         }});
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
      {[=](const Pass& pass) { return kv_heads * ceil_div(pass.rows, kCacheBlock); }, 1,
       [op, cache, kernel = kernels_.rotate](const Pass& pass, Range units, float*) {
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
  // A unit is one query, numbered by sequence, then by key-value head, then by row.
  operations_.push_back(
      {[=](const Pass& pass) { return pass.rows * op.heads; }, kQueryBatch,
       [op, cache, kernel = kernels_.attend](const Pass& pass, Range units, float* scratch) {
         for_each_sequence(
             pass.sequences[cache], units, op.heads, [&](const Sequence& sequence, Range piece) {
               const Index per_head = sequence.rows * op.heads / op.kv_heads;
               for (Index head = piece.begin / per_head; head * per_head < piece.end; ++head) {
                 const Range queries{std::max<Index>(piece.begin - head * per_head, 0),
                                     std::min(piece.end - head * per_head, per_head)};
                 kernel(op, sequence, head, queries, scratch);
               }
             });
       }});
}

Program::Pass Program::check(Index rows, const std::vector<SequenceArguments>& sequences) const {
  require(rows > 0 && rows <= max_rows_, "the pass has more rows than the buffers, or none");
  Pass pass{rows, {}, {}};
  pass.sequences.resize(caches_.empty() ? 1 : caches_.rbegin()->first + 1);
  Index first_row = 0;
  for (const auto& [caches, start, parents, state] : sequences) {
    const Index count = parents.size();
    for (Index row = 0; row < count; ++row) {
      require(parents[row] >= -1 && parents[row] < row, "a parent must precede its child");
    }
    require(start >= 0 && start <= INT32_MAX, "the committed length is out of range");
    require(caches.size() >= pass.sequences.size(), "a cache is missing");
    for (size_t cache = 0; cache < pass.sequences.size(); ++cache) {
      const auto& [keys, values] = caches[cache];
      const Index blocks = extent(keys, 0), layers = extent(keys, 1);
      require(is_half(keys) == is_half(values), "keys and values must be of one type");
      if (const auto use = caches_.find(cache); use != caches_.end()) {
        const auto& [shape, reach] = use->second;
        require(layers > shape.layer && extent(keys, 2) == shape.kv_heads &&
                    extent(keys, 3) == shape.head_dim && extent(keys, 4) == kCacheBlock,
                "the key cache has the wrong shape");
        require(extent(values, 0) == blocks && extent(values, 1) == layers &&
                    extent(values, 2) == shape.kv_heads && extent(values, 3) == kCacheBlock &&
                    extent(values, 4) == shape.padded_dim(),
                "the value cache has the wrong shape");
        require(blocks > 0 && std::min(start, reach) + count <= blocks * kCacheBlock,
                "the cache is too short");
      }
      pass.sequences[cache].push_back({keys.data(), values.data(), parents.data(), blocks, layers,
                                       start, first_row, count, is_half(keys)});
    }
    require(state || !recurrent_floats_.log_offset, "the recurrent state is missing");
    if (state) pass.recurrences.push_back(check(*state, parents, first_row));
    first_row += count;
  }
  require(first_row == rows || !needs_sequences_, "the sequences do not add up to the rows");
  return pass;
}

void Program::run(Index rows, const std::vector<SequenceArguments>& sequences) {
  const Pass pass = check(rows, sequences);
  const nb::gil_scoped_release release;
  const std::lock_guard one_pass(mutex_);

  const Index threads = pool_->threads();
  Index scratch = 0;
  for (const auto& [cache, use] : caches_) {
    for (const Sequence& sequence : pass.sequences[cache]) {
      scratch = std::max(scratch, use.heads.scratch_floats(sequence.start + sequence.rows));
    }
  }
  for (const Recurrence& sequence : pass.recurrences) {
    scratch =
        std::max(scratch, round_up(Delta::scratch_floats(widest_key_, sequence), kStateStrip));
  }
  scratch_.resize(std::max<size_t>(scratch_.size(), threads * scratch));

  std::vector<Index> units, tasks;
  for (const Operation& operation : operations_) {
    units.push_back(operation.units(pass));
    tasks.push_back(count_tasks(units.back(), operation.units_per_task, threads));
  }
  pool_->run(tasks, [&](Index phase, Index task, Index thread) {
    const Range range = task_units(units[phase], task, tasks[phase], threads);
    operations_[phase].run(pass, range, scratch_.data() + thread * scratch);
  });
}

}  // namespace blockdraft

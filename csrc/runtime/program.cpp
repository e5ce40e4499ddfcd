#include "runtime/program.h"

#include <algorithm>

namespace blockdraft {
namespace {

constexpr Index kRowsPerTask = 8;
constexpr Index kWeightsPerTask = 1 << 17;
constexpr Index kTasksPerThread = 4;  // More than one lets a fast thread relieve a slow one.

// Cuts a range of units where they pass from one sequence to the next, given the units in a
// row, and visits each piece in the sequence's own numbering.
template <class Visit>
void for_each_sequence(const std::vector<Sequence>& sequences, Range units, Index per_row,
                       Visit visit) {
  for (const Sequence& sequence : sequences) {
    const Index first = sequence.first_row * per_row;
    const Range piece{std::max<Index>(units.begin - first, 0),
                      std::min(units.end - first, sequence.rows * per_row)};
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

Heads Program::bind_heads(const Buffer& qkv, Index kv_heads, Index head_dim, Index layer) {
  const Rows rows = bind(qkv);
  require(head_dim > 0 && head_dim % 2 == 0, "the head size must be even");
  require(rows.width % head_dim == 0 && kv_heads > 0 && kv_heads <= rows.width / head_dim / 2,
          "qkv does not hold whole heads");
  require(layer >= 0, "the layer is negative");
  const Heads heads{rows, rows.width / head_dim - 2 * kv_heads, kv_heads, head_dim, layer};
  if (!cache_shape_) cache_shape_ = Attention{heads, {}, 0, false};
  require(cache_shape_->kv_heads == kv_heads && cache_shape_->head_dim == head_dim,
          "all layers of a program must have the same cache shape");
  cache_shape_->layer = std::max(cache_shape_->layer, layer);
  needs_sequences_ = true;
  return heads;
}

Matrix<QuantizedBlock> Program::record_quantize(Rows x) {
  const Index blocks = ceil_div(x.width, kQuantBlock);
  // Layers of one width take turns in one buffer. `max_rows_` only ever falls.
  const auto memory = quantized_.try_emplace(blocks, max_rows_ * blocks).first;
  const Matrix<QuantizedBlock> out{memory->second.data(), blocks, blocks};
  operations_.push_back({[](const Pass& pass) { return pass.rows; }, kRowsPerTask,
                         [=, kernel = kernels_.quantize](const Pass&, Range rows, float*) {
                           for (Index row = rows.begin; row < rows.end; ++row) {
                             kernel(x[row], x.width, out[row]);
                           }
                         }});
  return out;
}

void Program::linear(Buffer x, Packed weight, std::optional<Vector> bias, Buffer out,
                     Epilogue epilogue) {
  const Index panels = extent(weight, 0), panel = kernels_.panel;
  Linear op{bind(x),  bind(out), weight.data(), bind(bias, panels * panel), format_of(weight),
            epilogue, {}};
  const bool int8 = op.format == Format::kInt8;
  require(extent(weight, 2) == panel * (int8 ? kInt8BlockBytes : 1),
          "the weights are packed for other kernels");
  require(extent(weight, 1) == ceil_div(op.x.width, int8 ? kQuantBlock : 1),
          "the weights do not match the input's width");
  require(panels == ceil_div(op.out.width, epilogue == Epilogue::kSwiglu ? panel / 2 : panel),
          "the weights do not match the output's width");
  arrays_.emplace_back(weight);
  if (int8) op.quantized = record_quantize(op.x);
  operations_.push_back({[=](const Pass&) { return panels; },
                         ceil_div(kWeightsPerTask, panel * op.x.width),
                         [op, kernel = kernels_.linear](const Pass& pass, Range range, float*) {
                           kernel(op, pass.rows, range);
                         }});
}

void Program::norm(Buffer x, Vector weight, float eps, Buffer out) {
  const Norm op{bind(x), bind(out), bind(weight, extent(x, 1)), eps};
  require(op.x.width == op.out.width, "input and output differ in width");
  operations_.push_back(
      {[](const Pass& pass) { return pass.rows; }, kRowsPerTask,
       [op, kernel = kernels_.norm](const Pass&, Range rows, float*) { kernel(op, rows); }});
}

void Program::copy(Buffer x, Buffer out) {
  const Rows from = bind(x), to = bind(out);
  require(from.width == to.width, "input and output differ in width");
  operations_.push_back({[](const Pass& pass) { return pass.rows; }, kRowsPerTask,
                         [=](const Pass&, Range rows, float*) {
                           for (Index row = rows.begin; row < rows.end; ++row) {
                             std::copy_n(from[row], from.width, to[row]);
                           }
                         }});
}

void Program::convolve(Buffer x, Dense<const float, nb::ndim<2>> base, Buffer delta, Buffer out,
                       Epilogue epilogue) {
  Convolution op{bind(x), bind(out), bind(delta), base.data(), extent(base, 0), 0, epilogue};
  require(epilogue != Epilogue::kSwiglu, "a convolution stores or adds");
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
                           for_each_sequence(pass.sequences, rows, 1,
                                             [&](const Sequence& sequence, Range piece) {
                                               for (Index row = piece.begin; row < piece.end; ++row)
                                                 kernel(op, sequence, row);
                                             });
                         }});
}

void Program::rotate(Buffer qkv, Buffer angles, Index kv_heads, Index layer,
                     std::optional<Vector> q_norm, std::optional<Vector> k_norm, float eps) {
  const Index dim = extent(angles, 1);
  const Rotation op{bind_heads(qkv, kv_heads, dim, layer), bind(angles), bind(q_norm, dim),
                    bind(k_norm, dim), eps};
  // A unit is one head over many rows. Neighbouring rows' keys share cache lines, for which
  // threads would otherwise fight.
  operations_.push_back(
      {[=](const Pass& pass) { return kv_heads * ceil_div(pass.rows, kCacheBlock); }, 1,
       [op, kernel = kernels_.rotate](const Pass& pass, Range units, float*) {
         const Index parts = ceil_div(pass.rows, kCacheBlock);
         for (Index unit = units.begin; unit < units.end; ++unit) {
           const Range rows = Range{0, pass.rows}.part(unit % parts, parts);
           for_each_sequence(pass.sequences, rows, 1, [&](const Sequence& sequence, Range piece) {
             kernel(op, sequence, unit / parts, piece);
           });
         }
       }});
}

void Program::attend(Buffer qkv, Buffer out, Index kv_heads, Index layer, Index window,
                     bool causal) {
  const Index kv_width = extent(qkv, 1) - extent(out, 1);
  require(kv_heads > 0 && kv_heads <= kv_width && kv_width % (2 * kv_heads) == 0,
          "qkv and the output do not hold whole heads");
  const Attention op{bind_heads(qkv, kv_heads, kv_width / (2 * kv_heads), layer), bind(out), window,
                     causal};
  require(op.heads % kv_heads == 0, "query heads must be a multiple of key-value heads");
  require(window >= 0 && window <= INT32_MAX, "the window is out of range");
  // A unit is one query, numbered by sequence, then by key-value head, then by row.
  operations_.push_back(
      {[=](const Pass& pass) { return pass.rows * op.heads; }, kQueryBatch,
       [op, kernel = kernels_.attend](const Pass& pass, Range units, float* scratch) {
         for_each_sequence(
             pass.sequences, units, op.heads, [&](const Sequence& sequence, Range piece) {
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
  Pass pass{rows, {}};
  Index first_row = 0;
  for (const auto& [keys, values, start, parents] : sequences) {
    const Index count = parents.size(), blocks = extent(keys, 0), layers = extent(keys, 1);
    for (Index row = 0; row < count; ++row) {
      require(parents[row] >= -1 && parents[row] < row, "a parent must precede its child");
    }
    require(start >= 0 && start <= blocks * kCacheBlock - count, "the cache is too short");
    const Format format = format_of(keys);
    require(
        format == format_of(values) && (format == Format::kFloat32 || format == Format::kFloat16),
        "keys and values must both be float32, or both float16");
    if (const auto& shape = cache_shape_) {
      require(layers > shape->layer && extent(keys, 2) == shape->kv_heads &&
                  extent(keys, 3) == shape->head_dim && extent(keys, 4) == kCacheBlock,
              "the key cache has the wrong shape");
      require(extent(values, 0) == blocks && extent(values, 1) == layers &&
                  extent(values, 2) == shape->kv_heads && extent(values, 3) == kCacheBlock &&
                  extent(values, 4) == shape->padded_dim(),
              "the value cache has the wrong shape");
    }
    pass.sequences.push_back(
        {keys.data(), values.data(), parents.data(), layers, start, first_row, count, format});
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
  Index slots = 0;
  for (const Sequence& sequence : pass.sequences) {
    slots = std::max(slots, sequence.start + sequence.rows);
  }
  const Index scratch = cache_shape_ ? cache_shape_->scratch_floats(slots) : 0;
  scratch_.resize(std::max<size_t>(scratch_.size(), threads * scratch));

  std::vector<Index> units, tasks;
  for (const Operation& operation : operations_) {
    units.push_back(operation.units(pass));
    const Index rounds = ceil_div(units.back(), operation.units_per_task * threads);
    tasks.push_back(std::min(units.back(), std::min(rounds, kTasksPerThread) * threads));
  }
  pool_->run(tasks, [&](Index phase, Index task, Index thread) {
    const Range range = Range{0, units[phase]}.part(task, tasks[phase]);
    operations_[phase].run(pass, range, scratch_.data() + thread * scratch);
  });
}

}  // namespace blockdraft

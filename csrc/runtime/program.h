// A list of operations that Python records once and then runs in one call per pass.
#pragma once

#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>
#include <vector>

#include "bindings/arrays.h"
#include "runtime/pool.h"

namespace blockdraft {

using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using CacheArray = Dense<nb::ndim<5>>;
// Keys, values, the number of committed slots, and the parent of each new row.
using SequenceArguments = std::tuple<CacheArray, CacheArray, Index, std::vector<int32_t>>;

// Every argument is checked here, before a kernel sees it. The program keeps its arrays alive.
class Program {
 public:
  Program(const Kernels& kernels, std::shared_ptr<Pool> pool);

  void linear(Buffer x, Packed weight, std::optional<Vector> bias, Buffer out, Epilogue epilogue);
  void norm(Buffer x, Vector weight, float eps, Buffer out);
  void copy(Buffer x, Buffer out);
  void convolve(Buffer x, Dense<const float, nb::ndim<2>> base, Buffer delta, Buffer out,
                Epilogue epilogue);
  void rotate(Buffer qkv, Buffer angles, Index kv_heads, Index layer, std::optional<Vector> q_norm,
              std::optional<Vector> k_norm, float eps);
  void attend(Buffer qkv, Buffer out, Index kv_heads, Index layer, Index window, bool causal);

  void run(Index rows, const std::vector<SequenceArguments>& sequences);

 private:
  struct Pass {
    Index rows;
    std::vector<Sequence> sequences;
  };
  // An operation's work is a number of units, any range of which is a task.
  struct Operation {
    std::function<Index(const Pass&)> units;
    Index units_per_task;  // Fewer are not worth handing to another thread.
    std::function<void(const Pass&, Range units, float* scratch)> run;
  };

  Rows bind(const Buffer& buffer);
  const float* bind(const std::optional<Vector>& vector, Index size);
  Heads bind_heads(const Buffer& qkv, Index kv_heads, Index head_dim, Index layer);
  Matrix<QuantizedBlock> record_quantize(Rows x);
  Pass check(Index rows, const std::vector<SequenceArguments>& sequences) const;

  const Kernels& kernels_;
  std::shared_ptr<Pool> pool_;
  std::vector<Operation> operations_;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  Index max_rows_ = std::numeric_limits<Index>::max();
  bool needs_sequences_ = false;
  std::optional<Attention> cache_shape_;  // The heads of every cache, and the last layer used.
  std::map<Index, std::vector<QuantizedBlock>> quantized_;  // By the blocks in a row.
  std::vector<float> scratch_;
  std::mutex mutex_;
};

}  // namespace blockdraft

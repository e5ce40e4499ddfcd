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

#include "bindings/matrix.h"
#include "runtime/pool.h"

namespace blockdraft {

using Buffer = nb::ndarray<float, nb::ndim<2>, nb::device::cpu>;
using CacheArray = Dense<nb::ndim<5>>;
// Each cache's keys and values, the number of committed slots, and the parent of each new row.
using SequenceArguments =
    std::tuple<std::vector<std::pair<CacheArray, CacheArray>>, Index, std::vector<int32_t>>;
// Which of a sequence's caches, which layer in it, its key-value heads, and their size.
using CachePlace = std::tuple<Index, Index, Index, Index>;

// Every argument is checked here, before a kernel sees it. The program keeps its arrays alive.
class Program {
 public:
  Program(const Kernels& kernels, std::shared_ptr<Pool> pool);

  // The outputs of `weights` lie side by side, unless they are a gate and what it gates.
  void linear(Buffer x, const std::vector<PackedMatrix>& weights, Buffer out, Epilogue epilogue,
              float scale, float cap);
  void norm(Buffer x, Vector weight, float eps, Buffer out, Epilogue epilogue);
  void copy(Buffer x, Buffer out);
  void convolve(Buffer x, Dense<const float, nb::ndim<2>> base, Buffer delta, Buffer out,
                Epilogue epilogue);
  void rotate(Buffer qkv, CachePlace place, std::optional<Buffer> angles,
              std::optional<Buffer> query_scales, std::optional<Vector> q_norm,
              std::optional<Vector> k_norm, float eps);
  void attend(Buffer qkv, CachePlace place, Buffer out, Index window, bool causal, float scale,
              float cap);

  void run(Index rows, const std::vector<SequenceArguments>& sequences);

 private:
  struct Pass {
    Index rows;
    std::vector<std::vector<Sequence>> sequences;  // For each cache.
  };
  // What the operations ask of one cache.
  struct CacheUse {
    Heads heads;      // With the last layer used.
    Index reach = 0;  // The widest window.
  };
  // An operation's work is a number of units, any range of which is a task.
  struct Operation {
    std::function<Index(const Pass&)> units;
    Index units_per_task;  // Fewer are not worth handing to another thread.
    std::function<void(const Pass&, Range units, float* scratch)> run;
  };

  Rows bind(const Buffer& buffer);
  const float* bind(const std::optional<Vector>& vector, Index size);
  Heads bind_heads(const Buffer& qkv, CachePlace place);
  Matrix<const char> record_inputs(Rows x, const Format& format);
  Pass check(Index rows, const std::vector<SequenceArguments>& sequences) const;

  const Kernels& kernels_;
  std::shared_ptr<Pool> pool_;
  std::vector<Operation> operations_;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  Index max_rows_ = std::numeric_limits<Index>::max();
  bool needs_sequences_ = false;
  std::map<Index, CacheUse> caches_;
  // Rounded inputs, by their form and their width.
  std::map<std::pair<decltype(Format::quantize_inputs), Index>, std::vector<char>> quantized_;
  std::vector<float> scratch_;
  std::mutex mutex_;
};

}  // namespace blockdraft

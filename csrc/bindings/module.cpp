// The Python face of the kernels. src/blockdraft/_kernels.pyi documents it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "runtime/processor.h"
#include "runtime/program.h"
#include "sampling/gumbel.h"
#include "sampling/screen.h"
#include "sampling/shortlist.h"

namespace blockdraft {
namespace {

using Scores = Dense<float, nb::ndim<1>>;
using Ids = Dense<const int64_t, nb::ndim<1>>;

void pack_int8(const Kernels& kernels, Dense<const float, nb::ndim<3>> weights,
               Dense<int8_t, nb::ndim<3>> out) {
  const Index panel = kernels.panel, width = weights.shape(2);
  if (Index(weights.shape(1)) != panel || out.shape(0) != weights.shape(0) ||
      Index(out.shape(1)) != ceil_div(width, kQuantBlock) ||
      Index(out.shape(2)) != panel * kInt8BlockBytes) {
    throw nb::value_error("the weights and their panels differ in shape");
  }
  const nb::gil_scoped_release release;
  for (size_t i = 0; i < out.shape(0); ++i) {
    kernels.pack_int8(&weights(i, 0, 0), width, &out(i, 0, 0));
  }
}

int64_t gumbel_argmax(Vector logits, double temperature, float cutoff, uint64_t seed,
                      uint64_t position) {
  if (logits.size() == 0 || !(temperature > 0)) {
    throw nb::value_error("sampling needs logits and a positive temperature");
  }
  return Gumbel(seed, position).argmax(logits.data(), logits.size(), temperature, cutoff);
}

void add_gumbel(Scores scores, Ids tokens, uint64_t seed, uint64_t position) {
  if (scores.size() != tokens.size()) throw nb::value_error("scores and tokens differ in length");
  const Gumbel noise(seed, position);
  for (size_t i = 0; i < scores.size(); ++i) scores(i) += noise(tokens(i));
}

void find_largest(Vector values, Dense<int64_t, nb::ndim<1>> places) {
  if (places.size() == 0 || places.size() > values.size()) {
    throw nb::value_error("there must be at least one place, and a value for each");
  }
  largest(values.data(), values.size(), places.size(), places.data());
}

void rescore(Scores scores, Dense<const float, nb::ndim<2>> table, Ids places, Vector query) {
  const auto in_table = [&](int64_t place) { return size_t(place) < table.shape(0); };
  if (scores.size() != places.size() || query.size() != table.shape(1) ||
      !std::all_of(places.data(), places.data() + places.size(), in_table)) {
    throw nb::value_error("the scores, places and query do not fit the table");
  }
  add_products(table.data(), query.data(), query.size(), places.data(), places.size(),
               scores.data());
}

std::map<int64_t, std::pair<float, float>> favourites(Ids tokens, Vector logits, Vector scores,
                                                      size_t count,
                                                      const std::vector<int64_t>& others) {
  const size_t size = tokens.size();
  if (!count || !size || logits.size() != size || scores.size() != size) {
    throw nb::value_error("each token needs a logit and a score");
  }
  std::vector<float> plain(logits.data(), logits.data() + size);
  std::vector<float> noisy(scores.data(), scores.data() + size);
  if (!softmax(plain) || !softmax(noisy)) return {};
  std::vector<int64_t> places(std::min(count, size));
  largest(scores.data(), size, places.size(), places.data());
  for (const int64_t token : others) {
    const size_t place = std::find(tokens.data(), tokens.data() + size, token) - tokens.data();
    if (place < size) places.push_back(place);
  }
  std::map<int64_t, std::pair<float, float>> shares;
  for (const int64_t place : places) shares[tokens(place)] = {plain[place], noisy[place]};
  return shares;
}

}  // namespace
}  // namespace blockdraft

NB_MODULE(_kernels, m) {
  using namespace blockdraft;
  // A converted copy would silently detach an operation from the caller's array.
  const auto array = [](const char* name) { return nb::arg(name).noconvert(); };
  using namespace nb::literals;

  nb::set_leak_warnings(false);  // Python need not free a model that is alive at exit.
  m.attr("CACHE_BLOCK") = kCacheBlock;
  m.attr("QUANT_BLOCK") = kQuantBlock;
  m.attr("INT8_BLOCK_BYTES") = kInt8BlockBytes;
  m.def("supported_kernels", supported_kernels, nb::rv_policy::reference);
  m.def("gumbel_argmax", gumbel_argmax, "logits"_a, "temperature"_a, "cutoff"_a, "seed"_a,
        "position"_a);
  m.def("add_gumbel", add_gumbel, array("scores"), "tokens"_a, "seed"_a, "position"_a);
  m.def("find_largest", find_largest, "values"_a, array("places"));
  m.def("rescore", rescore, array("scores"), array("table"), "places"_a, "query"_a);
  m.def("favourites", favourites, "tokens"_a, "logits"_a, "scores"_a, "count"_a, "others"_a);

  nb::enum_<Epilogue>(m, "Epilogue")
      .value("STORE", Epilogue::kStore)
      .value("ADD", Epilogue::kAdd)
      .value("SWIGLU", Epilogue::kSwiglu);

  nb::class_<Kernels>(m, "Kernels")
      .def_ro("name", &Kernels::name)
      .def_ro("panel", &Kernels::panel)
      .def("pack_int8", pack_int8, array("weights"), array("out"));

  nb::class_<Screen>(m, "Screen")
      .def(nb::init<const Kernels&, Packed, Packed>(), "kernels"_a, array("exact"), array("coarse"))
      .def("argmax", &Screen::argmax, array("x"), array("estimates"));

  nb::class_<Pool>(m, "Pool").def(nb::init<Index>(), "threads"_a);

  nb::class_<Program>(m, "Program")
      .def(nb::init<const Kernels&, std::shared_ptr<Pool>>(), "kernels"_a, "pool"_a)
      .def("linear", &Program::linear, array("x"), array("weight"), array("bias").none(),
           array("out"), "epilogue"_a)
      .def("norm", &Program::norm, array("x"), array("weight"), "eps"_a, array("out"))
      .def("copy", &Program::copy, array("x"), array("out"))
      .def("convolve", &Program::convolve, array("x"), array("base"), array("delta"), array("out"),
           "epilogue"_a)
      .def("rotate", &Program::rotate, array("qkv"), array("angles"), "kv_heads"_a, "layer"_a,
           array("q_norm").none(), array("k_norm").none(), "eps"_a)
      .def("attend", &Program::attend, array("qkv"), array("out"), "kv_heads"_a, "layer"_a,
           "window"_a, "causal"_a)
      .def("run", &Program::run, "rows"_a, array("segments"));
}

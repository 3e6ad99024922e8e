// internal/kv_store.h, and what generating needs of internal/budgets.h.
#include "headrace/internal/kv_store.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "convert.h"
#include "handle_kernels.h"
#include "headrace/error.h"
#include "headrace/internal/budgets.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;
using namespace internal;

// `tensor` is [1, heads, rows, size], and is replaced by a copy if its heads are not contiguous.
Heads heads_of(const Tensors& tensors, nb::object& tensor) {
  const std::optional<PlainTensor> seen = tensors.plain(tensor);
  if (!seen || seen->shape.size() != 4 || seen->shape[0] != 1) {
    throw ArgumentError("The KV cache takes tensors of [1, heads, tokens, size] on the CPU, in 16 or 32 bits.");
  }
  if (seen->strides[3] != 1 && seen->shape[3] > 1) return heads_of(tensors, tensor = tensor.attr("contiguous")());
  return {seen->data, seen->dtype, seen->shape[2], seen->shape[1], seen->shape[3], seen->strides[2], seen->strides[1]};
}

nb::object attend(KvStore& store, const HandleKernels& kernels, nb::object query, nb::object key, nb::object value,
                  float scale, float softcap, std::int64_t window, nb::handle sinks) {
  const Tensors& tensors = kernels.tensors();
  const Heads queries = heads_of(tensors, query);
  const Heads keys = heads_of(tensors, key);
  const Heads values = heads_of(tensors, value);
  AttentionOptions options{scale, softcap, {window}};
  if (!sinks.is_none()) {
    const std::optional<PlainTensor> seen = tensors.plain(sinks);
    if (!seen || seen->dtype != DType::kF32 || seen->shape.size() != 1 || !seen->is_contiguous) {
      throw ArgumentError("Attention's sinks must be one contiguous row of float32.");
    }
    options.sinks = {static_cast<const float*>(seen->data), static_cast<std::size_t>(seen->shape[0])};
  }
  auto [output, data] = tensors.empty({1, queries.rows, queries.count, values.size}, queries.dtype);
  const Execution execution = on(tensors.threads());
  {
    const nb::gil_scoped_release released;
    store.attend(queries, keys, values, options, data, execution);
  }
  return std::move(output);
}

}  // namespace

void bind_kv_store(nb::module_& module) {
  nb::class_<KvStore>(module, "KvStore")
      .def(nb::init<WeightStore>(), "store"_a)
      .def("expect", &KvStore::expect, "model"_a, "layers"_a, "largest_token_bytes"_a)
      .def("forget", &KvStore::forget, "model"_a)
      .def("token_bytes", &KvStore::token_bytes, "model"_a)
      .def(
          "resume",
          [](KvStore& store, KvStore::ModelId model, RequestId request, const std::vector<Token>& text) {
            return store.resume(model, request, text);
          },
          "model"_a, "request"_a, "text"_a)
      .def("close", &KvStore::close, "model"_a, "request"_a, "length"_a, WithoutGil())
      .def("expect_follow_ups", &KvStore::expect_follow_ups)
      .def("rest", &KvStore::rest, WithoutGil())
      .def("begin_pass", &KvStore::begin_pass, "model"_a, "segments"_a, WithoutGil())
      .def("attend", &attend, "kernels"_a, "query"_a, "key"_a, "value"_a, "scale"_a, "softcap"_a, "window"_a,
           "sinks"_a.none())
      .def("end_pass", &KvStore::end_pass);

  nb::class_<BudgetRoom>(module, "BudgetRoom")
      .def_ro("most_bytes", &BudgetRoom::most_bytes)
      .def_ro("free_bytes", &BudgetRoom::free_bytes)
      .def_ro("weight_bytes", &BudgetRoom::weight_bytes);
  module.def("budget_room", &budget_room, "store"_a, WithoutGil());
  module.def("set_favoured", nb::overload_cast<const WeightStore&, bool>(&set_favoured), "store"_a, "is_favoured"_a,
             WithoutGil());
  nb::class_<Allowance>(module, "Allowance")
      .def(nb::init<WeightStore>(), "store"_a)
      .def_prop_ro("bytes", &Allowance::bytes)
      .def("resize", &Allowance::resize, "bytes"_a, WithoutGil());
}

}  // namespace headrace::binding

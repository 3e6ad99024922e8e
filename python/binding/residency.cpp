// residency.h.
#include "headrace/residency.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace headrace::binding {

using namespace nb::literals;

void bind_residency(nb::module_& module) {
  nb::enum_<WeightUse>(module, "WeightUse")
      .value("product", WeightUse::kProduct)
      .value("whole", WeightUse::kWhole)
      .value("lookup", WeightUse::kLookup)
      .value("routed", WeightUse::kRouted);
  module.def("guess_use", &guess_use, "name"_a, "shape"_a);

  nb::class_<WeightLayout>(module, "WeightLayout")
      .def(nb::init<std::string, Shape, StorageFormat, WeightUse, DType>(), "name"_a, "shape"_a, "format"_a, "use"_a,
           "compute_dtype"_a)
      .def_ro("name", &WeightLayout::name)
      .def_ro("shape", &WeightLayout::shape)
      .def_ro("format", &WeightLayout::format, nb::rv_policy::copy)
      .def_ro("use", &WeightLayout::use)
      .def_ro("compute_dtype", &WeightLayout::compute_dtype);
  module.def(
      "check_budget",
      [](const std::vector<WeightLayout>& weights, std::uint64_t budget_bytes) { check_budget(weights, budget_bytes); },
      "weights"_a, "budget_bytes"_a);
}

}  // namespace headrace::binding

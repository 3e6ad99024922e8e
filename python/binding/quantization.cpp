// internal/quantization.h and internal/quantized_weights.h.
#include "headrace/internal/quantization.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "headrace/internal/quantized_weights.h"
#include "text.h"

namespace headrace::binding {

using namespace nb::literals;

void bind_quantization(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;

  nb::class_<Quantization>(module, "Quantization")
      .def_ro("method", &Quantization::method)
      .def_ro("declared_by", &Quantization::declared_by)
      .def_ro("codes", &Quantization::codes)
      .def_ro("companions", &Quantization::companions)
      .def_ro("is_binding", &Quantization::is_binding);
  nb::enum_<Destination>(module, "Destination")
      .value("unknown", Destination::kUnknown)
      .value("unused", Destination::kUnused)
      .value("wide_parameter", Destination::kWideParameter)
      .value("other", Destination::kOther);
  nb::class_<OfferedTensor>(module, "OfferedTensor")
      .def(nb::init<std::string, StorageFormat, Shape, Destination>(), "name"_a, "format"_a, "shape"_a,
           "destination"_a);
  module.def(
      "declared_in_folder", [](const std::filesystem::path& folder) { return declared_in_folder(folder); }, "folder"_a,
      without_gil);
  module.def("declared_for", &declared_for, "checkpoint"_a, without_gil);
  module.def(
      "find_quantization",
      [](const std::vector<OfferedTensor>& tensors, const std::optional<Quantization>& declared,
         bool model_lacks_values) { return find_quantization(tensors, declared, model_lacks_values); },
      "tensors"_a, "declared"_a.none(), "model_lacks_values"_a);
  module.def("refuse_quantization", &refuse_quantization, "quantization"_a.none(), "source"_a);
  module.def(
      "check_quantization",
      [](const std::filesystem::path& folder, const Text& source) { check_quantization(folder, source); }, "folder"_a,
      "source"_a = "", without_gil);
  module.def("without_quantization", &without_quantization, "config"_a);
  module.def("is_declaration_file", &is_declaration_file, "name"_a);
  module.def("is_declaration_key", &is_declaration_key, "key"_a);

  nb::class_<RawTensor>(module, "RawTensor")
      .def(nb::init<std::string, StorageFormat, Shape, Extent, bool>(), "name"_a, "format"_a, "shape"_a, "extent"_a,
           "is_taken"_a = false);
  nb::class_<QuantizedWeight>(module, "QuantizedWeight")
      .def_ro("weight", &QuantizedWeight::weight)
      .def_ro("layout", &QuantizedWeight::layout)
      .def_ro("stored_names", &QuantizedWeight::stored_names);
  nb::class_<QuantizedWeights>(module, "QuantizedWeights")
      .def_ro("weights", &QuantizedWeights::weights)
      .def_ro("unneeded", &QuantizedWeights::unneeded)
      .def_ro("original_dtype", &QuantizedWeights::original_dtype);
  module.def(
      "quantized_weights",
      [](const std::vector<RawTensor>& tensors, const std::optional<Quantization>& declared, const Text& source) {
        return quantized_weights(tensors, declared, source);
      },
      "tensors"_a, "declared"_a.none(), "source"_a, without_gil);
  module.def("quantized_weights", nb::overload_cast<const Checkpoint&>(&quantized_weights), "checkpoint"_a,
             without_gil);
}

}  // namespace headrace::binding

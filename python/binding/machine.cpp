// internal/machine.h.
#include "headrace/internal/machine.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace headrace::binding {

using namespace nb::literals;
using namespace internal;

void bind_machine(nb::module_& module) {
  nb::class_<MeasuredMachine>(module, "MeasuredMachine")
      .def(
          "__init__",
          [](MeasuredMachine* self, const std::filesystem::path& folder) {
            new (self) MeasuredMachine({nullptr, folder});
          },
          "folder"_a)
      .def("disk_bytes_per_second", &MeasuredMachine::disk_bytes_per_second)
      .def("memory_bytes_per_second", &MeasuredMachine::memory_bytes_per_second)
      .def("product_bytes_per_second", &MeasuredMachine::product_bytes_per_second, "weight"_a, "tokens"_a)
      .def("seconds_per_weight", &MeasuredMachine::seconds_per_weight);
  nb::class_<Finding>(module, "Finding")
      .def_ro("name", &Finding::name)
      .def_ro("value", &Finding::value)
      .def_ro("remedy", &Finding::remedy);
  module.def("download_folder", &download_folder);
  module.def(
      "examine_machine", [](const std::filesystem::path& folder) { return examine_machine(folder); }, "folder"_a);
}

}  // namespace headrace::binding

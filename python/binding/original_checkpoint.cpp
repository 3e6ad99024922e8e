// internal/original_checkpoint.h.
#include "headrace/internal/original_checkpoint.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace headrace::binding {

using namespace nb::literals;

void bind_original_checkpoint(nb::module_& module) {
  module.def("declaring_files", &declaring_files, "folder"_a, "replaced"_a);
  module.def("remove_declaring_files", &remove_declaring_files, "folder"_a, "companions"_a);
  module.def(
      "undeclared",
      [](const std::filesystem::path& folder, const std::map<std::string, std::string>& companions,
         const std::string& variant) { return undeclared(folder, companions, variant); },
      "folder"_a, "companions"_a, "variant"_a);
  module.def("configured_dtype", &configured_dtype, "folder"_a, "replaced"_a);
  module.def(
      "original_dtype",
      [](std::optional<DType> configured, std::optional<DType> shown,
         const std::vector<std::pair<StorageFormat, Shape>>& tensors) {
        return original_dtype(configured, shown, tensors);
      },
      "configured"_a.none(), "shown"_a.none(), "tensors"_a);
  module.def(
      "formats_in_original_dtype",
      [](const std::vector<TensorToSave>& tensors, std::optional<DType> storage_dtype, DType original) {
        return formats_in_original_dtype(tensors, storage_dtype, original);
      },
      "tensors"_a, "storage_dtype"_a.none(), "original"_a);
}

}  // namespace headrace::binding

// internal/original_checkpoint.h.
#include "headrace/internal/original_checkpoint.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"

namespace headrace::binding {

using namespace nb::literals;

void bind_original_checkpoint(nb::module_& module) {
  module.def("declaring_files", &declaring_files, "folder"_a, "replaced"_a);
  module.def(
      "remove_declaring_files",
      [](const std::filesystem::path& folder, const std::vector<std::string>& kept) {
        remove_declaring_files(folder, kept);
      },
      "folder"_a, "kept"_a);
  module.def("configured_dtype", &configured_dtype, "folder"_a, "replaced"_a);
  module.def(
      "formats_in_original_dtype",
      [](const std::vector<TensorToSave>& tensors, std::optional<DType> storage_dtype, DType original) {
        return formats_in_original_dtype(tensors, storage_dtype, original);
      },
      "tensors"_a, "storage_dtype"_a.none(), "original"_a);
}

}  // namespace headrace::binding

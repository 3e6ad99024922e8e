// The small headers: dtypes, storage formats, sizes, memory, the timeline and I/O modes.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "headrace/dtype.h"
#include "headrace/file_system.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/formats.h"
#include "headrace/internal/progress_bar.h"
#include "headrace/internal/quantizing.h"
#include "headrace/kernels.h"
#include "headrace/memory.h"
#include "headrace/storage.h"
#include "headrace/text.h"
#include "headrace/timeline.h"
#include "text.h"

namespace headrace::binding {

using namespace nb::literals;

void bind_base(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (int i = 0; i < kDTypeCount; ++i) dtypes.value(dtype_name(static_cast<DType>(i)).data(), static_cast<DType>(i));
  dtypes.value("int4", DType::kInt4);
  module.def("parse_dtype", [](const Text& text) { return parse_dtype(text); }, "text"_a);
  module.def("can_cast", &can_cast, "source"_a, "target"_a);
  module.def("row_length", nb::overload_cast<const Shape&>(&row_length), "shape"_a);

  nb::class_<StorageFormat>(module, "StorageFormat")
      .def(nb::init<DType, bool>(), "dtype"_a, "scaled"_a = false)
      .def_ro("dtype", &StorageFormat::dtype)
      .def_ro("scaled", &StorageFormat::scaled)
      .def_static(
          "named", [](const std::string& name) { return format_named(name); }, "name"_a)
      .def_prop_ro("name", [](const StorageFormat& format) { return encoding_of(format).name; })
      .def_prop_ro("is_plain", [](const StorageFormat& format) { return is_plain(format); })
      .def_prop_ro("is_blocks", [](const StorageFormat& format) { return block_layout_of(format) != nullptr; })
      .def_prop_ro("value_dtype", [](const StorageFormat& format) { return value_dtype(format); })
      .def("__eq__", [](const StorageFormat& a, const StorageFormat& b) { return a == b; }, nb::is_operator());
  nb::enum_<Sensitivity>(module, "Sensitivity")
      .value("none", Sensitivity::kNone)
      .value("output_table", Sensitivity::kOutputTable)
      .value("keep_wide", Sensitivity::kKeepWide);
  module.def("stored_bytes", &stored_bytes, "format"_a, "shape"_a);
  module.def("holds_exactly", &holds_exactly, "dtype"_a, "format"_a);
  module.def("check_storage_dtype", &check_storage_dtype, "dtype"_a);
  module.def("quantizes", &quantizes, "storage_dtype"_a.none());
  module.def("choose_storage", &choose_storage, "current"_a, "shape"_a, "requested"_a.none(), "sensitivity"_a);

  module.def(
      "parse_size",
      [](const Text& text, std::optional<std::uint64_t> whole_bytes) { return parse_size(text, whole_bytes); },
      "text"_a, "whole_bytes"_a = nb::none());
  module.def("format_size", &format_size, "bytes"_a);
  module.def("printable", [](const Text& text) { return printable(text); }, "text"_a);

  nb::class_<ProgressBar>(module, "ProgressBar")
      .def(nb::init<std::string>(), "label"_a)
      .def(
          "show",
          [](ProgressBar& bar, std::uint64_t done_bytes, std::uint64_t total_bytes) {
            if (const Progress draw = bar.callback()) draw(done_bytes, total_bytes);
          },
          "done_bytes"_a, "total_bytes"_a)
      .def("wipe", &ProgressBar::wipe);

  nb::class_<AvailableMemory>(module, "AvailableMemory")
      .def_ro("bytes", &AvailableMemory::bytes)
      .def_ro("origin", &AvailableMemory::origin);
  module.def("available_memory", &available_memory, "root"_a = "/");
  module.def("default_budget", &default_budget, "root"_a = "/");
  module.def("peak_process_bytes", &peak_process_bytes);

  module.def("start_timeline", &start_timeline, "path"_a);
  module.def("stop_timeline", &stop_timeline);

  nb::enum_<IoMode>(module, "IoMode")
      .value("auto", IoMode::kAuto)
      .value("direct", IoMode::kDirect)
      .value("cached", IoMode::kCached);
  module.def("parse_io_mode", [](const Text& text) { return parse_io_mode(text); }, "text"_a);
}

}  // namespace headrace::binding

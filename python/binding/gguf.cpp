// internal/gguf.h.
#include "headrace/internal/gguf.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"
#include "tensors.h"
#include "text.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;

template <typename Number>
nb::object to_python(Number number) {
  return nb::cast(number);
}

// Bytes that are not UTF-8 become lone surrogates, as they do in file names.
nb::object to_python(const std::string& text) {
  return owned(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
}

template <typename Element>
nb::object to_python(const std::vector<Element>& array) {
  nb::list elements;
  for (const Element& each : array) elements.append(to_python(each));
  return elements;
}

nb::dict metadata_of(const Checkpoint& checkpoint) {
  nb::dict entries;
  if (const GgufMetadata* const metadata = gguf_metadata(checkpoint)) {
    for (const auto& [key, value] : *metadata) {
      entries[to_python(key)] = std::visit([](const auto& held) { return to_python(held); }, value);
    }
  }
  return entries;
}

}  // namespace

void bind_gguf(nb::module_& module) {
  module.def("is_gguf_file", [](const std::filesystem::path& path) { return is_gguf_file(path); }, "path"_a);
  module.def(
      "is_gguf", [](const Checkpoint& checkpoint) { return gguf_metadata(checkpoint) != nullptr; }, "checkpoint"_a);
  module.def("gguf_metadata", &metadata_of, "checkpoint"_a);
  module.def("gguf_configuration", &gguf_configuration, "checkpoint"_a);
  module.def("is_gguf_language_model", &is_gguf_language_model, "checkpoint"_a);

  nb::enum_<GgufNames>(module, "GgufNames")
      .value("stored", GgufNames::kStored)
      .value("model", GgufNames::kModel)
      .value("published", GgufNames::kPublished);
  module.def(
      "gguf_names_for",
      [](const Checkpoint& checkpoint, const std::vector<Text>& own_names) {
        return gguf_names_for(checkpoint, {own_names.begin(), own_names.end()});
      },
      "checkpoint"_a, "own_names"_a);

  module.def("gguf_weights", &gguf_weights, "checkpoint"_a, "names"_a, WithoutGil());
}

}  // namespace headrace::binding

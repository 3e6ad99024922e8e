// checkpoint_reader.h, checkpoint_writer.h, internal/saved_format.h and internal/side_files.h.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "convert.h"
#include "headrace/checkpoint_reader.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/internal/records.h"
#include "headrace/internal/saved_format.h"
#include "headrace/internal/side_files.h"
#include "headrace/weight_store.h"
#include "text.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;
using Texts = std::map<std::string, std::string>;

std::vector<std::uint64_t> read(const std::vector<std::tuple<TensorInfo, DType, Buffer>>& wanted, int threads) {
  std::vector<TensorRead> reads;
  reads.reserve(wanted.size());
  for (const auto& [tensor, dtype, memory] : wanted) reads.push_back({&tensor, dtype, bytes_of(memory)});
  const nb::gil_scoped_release released;
  return read_tensors(reads, {IoMode::kAuto, threads, progress_to(nb::none())});
}

// Each tensor comes with a function that returns its values as a Weight, and the format to read that in.
using Outgoing = std::tuple<std::string, StorageFormat, Shape, nb::callable, StorageFormat>;

std::map<std::string, std::uint64_t> save(const std::filesystem::path& folder, const std::vector<Outgoing>& given,
                                          std::uint64_t max_shard_bytes, const Text& variant, const std::string& stem,
                                          const Texts& ties, const Texts& companions, const Texts& metadata,
                                          int threads, nb::handle progress) {
  std::vector<OutgoingTensor> tensors;
  tensors.reserve(given.size());
  for (const Outgoing& each : given) {
    tensors.push_back({std::get<0>(each), std::get<1>(each), std::get<2>(each), [&each, threads]() -> ByteWriter {
                         const nb::gil_scoped_acquire gil;
                         return writer_of(nb::cast<Weight>(std::get<3>(each)()), std::get<4>(each), on(threads));
                       }});
  }
  const nb::gil_scoped_release released;
  return save_checkpoint(folder, tensors,
                         {max_shard_bytes, variant, stem, metadata, ties, companions, nullptr, progress_to(progress)})
      .clamped;
}

}  // namespace

void bind_checkpoint_io(nb::module_& module) {
  module.def("read_tensors", &read, "reads"_a, "threads"_a);
  module.def("save_checkpoint", &save, "folder"_a, "tensors"_a, "max_shard_bytes"_a, "variant"_a, "stem"_a, "ties"_a,
             "companions"_a, "metadata"_a = Texts(), "threads"_a = 1, "progress"_a = nb::none());
  module.def(
      "pending_companions", [](const Checkpoint& checkpoint) { return pending_companions(checkpoint); },
      "checkpoint"_a);
  nb::class_<TensorToSave>(module, "TensorToSave")
      .def(nb::init<DType, Shape, std::optional<StorageFormat>, bool, Sensitivity, std::string, bool, bool>(),
           "shown_dtype"_a, "shape"_a, "stored"_a.none(), "was_widened"_a, "sensitivity"_a, "name"_a, "is_from_gguf"_a,
           "rests_in_file"_a);
  module.def(
      "saved_formats",
      [](const std::vector<TensorToSave>& tensors, std::optional<DType> storage_dtype) {
        return saved_formats(tensors, storage_dtype);
      },
      "tensors"_a, "storage_dtype"_a.none());
  module.def("extent_of_weight", &extent_of_weight, "weight"_a);
  module.def("rests_in_gguf_file", &rests_in_gguf_file, "weight"_a, nb::call_guard<nb::gil_scoped_release>());
  nb::enum_<SideFile>(module, "SideFile")
      .value("none", SideFile::kNone)
      .value("configuration", SideFile::kConfiguration)
      .value("tokenizer", SideFile::kTokenizer)
      .value("processor", SideFile::kProcessor)
      .value("code", SideFile::kCode)
      .value("adapter", SideFile::kAdapter)
      .value("extra_weights", SideFile::kExtraWeights);
  module.def("classify_side_file", [](const Text& path) { return classify_side_file(path); }, "path"_a);
  module.def("describe_ignored_adapter", &describe_ignored_adapter, "checkpoint"_a, "model_class"_a);
}

}  // namespace headrace::binding

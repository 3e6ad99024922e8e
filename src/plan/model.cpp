#include "headrace/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "headrace/error.h"
#include "headrace/internal/quantizing.h"
#include "headrace/text.h"

namespace headrace {
namespace {

constexpr std::size_t kListedNames = 5;

std::size_t count_of(const ModelTensor& tensor, Layer layer) {
  return std::count(tensor.layers.begin(), tensor.layers.end(), layer);
}

const std::string& name_of(const ModelTensor& tensor) {
  if (tensor.names.empty()) throw ArgumentError("A model's tensor has no name. Give it one.");
  return tensor.names.front();
}

}  // namespace

WeightUse use_of(const ModelTensor& tensor) {
  if (tensor.shape.size() < 2 || count_of(tensor, Layer::kConvolution) > 0) return WeightUse::kWhole;
  if (count_of(tensor, Layer::kEmbedding) == tensor.names.size()) return WeightUse::kLookup;
  return guess_use(name_of(tensor), tensor.shape) == WeightUse::kRouted ? WeightUse::kRouted : WeightUse::kProduct;
}

Sensitivity sensitivity_of(const ModelTensor& tensor) {
  if (tensor.keep_wide) return Sensitivity::kKeepWide;
  const std::size_t tables = count_of(tensor, Layer::kEmbedding);
  return tables > 0 && tables < tensor.names.size() ? Sensitivity::kOutputTable : Sensitivity::kNone;
}

WeightLayout layout_of(const ModelTensor& tensor, StorageFormat current, std::optional<DType> storage_dtype,
                       DType compute_dtype) {
  const StorageFormat format =
      choose_storage_by_name(name_of(tensor), current, tensor.shape, storage_dtype, sensitivity_of(tensor));
  return {name_of(tensor), tensor.shape, format, use_of(tensor), compute_dtype};
}

void check_compute_dtype(DType dtype) {
  if (dtype == DType::kF32 || dtype == DType::kBF16 || dtype == DType::kF16 || dtype == DType::kF64) return;
  throw ArgumentError(fmt::format(
      "A model cannot compute in {}. Use float32, bfloat16 or float16, and storage_dtype for fp8, int8 or int4.",
      dtype_name(dtype)));
}

bool may_be_missing(std::string_view name) { return name.ends_with("num_batches_tracked"); }

Matching match_tensors(std::span<const ModelTensor> tensors, std::span<const StoredTensor> stored,
                       std::string_view source) {
  std::unordered_map<std::string_view, const Shape*> shapes;
  for (const StoredTensor& each : stored) shapes.emplace(each.name, &each.shape);
  std::unordered_set<std::string_view> known;
  Matching matching;
  for (const ModelTensor& tensor : tensors) {
    std::vector<std::string>& found = matching.found.emplace_back();
    for (const std::string& name : tensor.names) {
      known.insert(name);
      const auto entry = shapes.find(name);
      if (!tensor.is_saved || entry == shapes.end()) continue;
      if (const Shape& shape = *entry->second; shape != tensor.shape && !(tensor.shape.empty() && shape == Shape{1})) {
        throw CheckpointError(fmt::format(
            "{} holds {} with the shape {}, but the model's is {}. Use the configuration that the checkpoint was "
            "saved with, or download it again.",
            printable(source), in_quotes(name), format_shape(shape), format_shape(tensor.shape)));
      }
      found.push_back(name);
    }
  }
  for (const StoredTensor& each : stored) {
    if (!known.contains(each.name)) matching.extra.push_back(each.name);
  }
  return matching;
}

std::string list_names(const std::vector<std::string>& names) {
  std::string text;
  for (std::size_t i = 0; i < std::min(names.size(), kListedNames); ++i) text += (i ? ", " : "") + in_quotes(names[i]);
  return names.size() > kListedNames ? fmt::format("{} and {} more", text, names.size() - kListedNames) : text;
}

std::string describe_clamping(std::string_view name, std::uint64_t count, DType dtype) {
  return fmt::format(
      "{} holds {} values too large for {}, which were clamped. Use bfloat16, or fp8 as storage_dtype, which have the "
      "range.",
      in_quotes(name), count, dtype_name(dtype));
}

}  // namespace headrace

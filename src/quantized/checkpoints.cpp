// Quantized checkpoints in files, with no model to ask.
#include <algorithm>

#include "checkpoint/model_config.h"
#include "headrace/internal/original_checkpoint.h"
#include "headrace/internal/quantized_weights.h"
#include "stream/convert.h"

namespace headrace {

namespace fs = std::filesystem;

std::vector<RawTensor> raw_tensors(const Checkpoint& checkpoint) {
  std::vector<RawTensor> tensors;
  tensors.reserve(checkpoint.tensors().size() + checkpoint.ties().size());
  Extent file;
  const auto add = [&](const std::string& name, const TensorInfo& tensor) {
    if (!file.source || file.source->file() != tensor.file) file = extent_of(tensor);
    tensors.push_back({name, tensor.format, tensor.shape, {file.source, tensor.offset, tensor.bytes}});
  };
  for (const TensorInfo& tensor : checkpoint.tensors()) add(tensor.name, tensor);
  for (const auto& [alias, name] : checkpoint.ties()) add(alias, *checkpoint.find(name));
  return tensors;
}

QuantizedWeights quantized_weights(const Checkpoint& checkpoint) {
  return quantized_weights(raw_tensors(checkpoint), declared_for(checkpoint), checkpoint.path().string());
}

std::unordered_set<std::string_view> replaced_names(const QuantizedWeights& quantized) {
  std::unordered_set<std::string_view> names(quantized.unneeded.begin(), quantized.unneeded.end());
  for (const QuantizedWeight& each : quantized.weights)
    names.insert(each.stored_names.begin(), each.stored_names.end());
  return names;
}

std::unordered_map<std::string_view, const StoredWeight*> weights_by_codes(const QuantizedWeights& quantized) {
  std::unordered_map<std::string_view, const StoredWeight*> weights;
  for (const QuantizedWeight& each : quantized.weights) weights[each.stored_names.front()] = &each.weight;
  return weights;
}

std::vector<TensorInfo> other_tensors(const Checkpoint& checkpoint, const QuantizedWeights& quantized) {
  const std::unordered_set<std::string_view> replaced = replaced_names(quantized);
  std::vector<TensorInfo> others;
  std::ranges::copy_if(checkpoint.tensors(), std::back_inserter(others),
                       [&](const TensorInfo& tensor) { return !replaced.contains(tensor.name); });
  return others;
}

DType original_dtype(const Checkpoint& checkpoint, const QuantizedWeights& quantized) {
  std::vector<std::pair<StorageFormat, Shape>> others;
  for (const TensorInfo& tensor : other_tensors(checkpoint, quantized))
    others.emplace_back(tensor.format, tensor.shape);
  const fs::path folder = fs::absolute(checkpoint.path()).parent_path();
  return original_dtype(configured_dtype(folder, pending_companions(checkpoint)), quantized.original_dtype, others);
}

SaveResult save_as_it_is(const Checkpoint& source, const fs::path& folder, SaveOptions saving) {
  saving.metadata = source.metadata();
  saving.ties = source.ties();
  return save_converted({source.tensors()}, folder, {}, saving);
}

SaveResult save_dequantized(const Checkpoint& source, const QuantizedWeights& quantized, const fs::path& folder,
                            const ConvertOptions& options, SaveOptions saving) {
  ToConvert contents{other_tensors(source, quantized), {}, original_dtype(source, quantized)};
  for (const QuantizedWeight& each : quantized.weights) contents.weights.push_back(each.weight);
  const std::unordered_set<std::string_view> replaced = replaced_names(quantized);
  std::erase_if(saving.ties, [&](const auto& tie) { return replaced.contains(tie.first); });
  std::erase_if(saving.metadata, [](const auto& entry) { return is_declaration_key(entry.first); });
  return save_converted(contents, folder, options, saving);
}

}  // namespace headrace

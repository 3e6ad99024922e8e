#include "stored.h"

#include <ATen/ops/empty.h>

#include <unordered_set>

#include "convert.h"
#include "headrace/checkpoint_reader.h"
#include "headrace/internal/names.h"

namespace headrace::libtorch {
namespace {

QuantizedWeights quantized_weights_for(const Checkpoint& checkpoint, const std::vector<std::string>& own_names,
                                       const Rename& rename) {
  std::vector<RawTensor> tensors = raw_tensors(checkpoint);
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const RawTensor& tensor : tensors) names.push_back(rename ? rename(tensor.name) : tensor.name);
  const std::map<std::string, std::string> unwrapped = unwrap_names(names, own_names);
  const std::unordered_set<std::string_view> own(own_names.begin(), own_names.end());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    tensors[i].is_taken = own.contains(unwrapped.contains(names[i]) ? unwrapped.at(names[i]) : names[i]);
  }
  return quantized_weights(tensors, declared_for(checkpoint), checkpoint.path().string());
}

}  // namespace

std::vector<StoredRows> Stored::parts() const {
  return tensor != nullptr ? record_of(tensor->shape, tensor->format, {extent_of(*tensor)}) : weight->parts;
}

StoredTensors::StoredTensors(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {
  gguf_metadata(checkpoint_) != nullptr ? add_gguf_weights(GgufNames::kStored) : add_tensors();
}

StoredTensors::StoredTensors(Checkpoint checkpoint, const std::vector<std::string>& own_names, const Rename& rename)
    : checkpoint_(std::move(checkpoint)) {
  if (gguf_metadata(checkpoint_) != nullptr) {
    add_gguf_weights(gguf_names_for(checkpoint_, own_names, rename));
    return;
  }
  quantized_ = quantized_weights_for(checkpoint_, own_names, rename);
  add_tensors();
}

void StoredTensors::add_gguf_weights(GgufNames names) {
  gguf_weights_ = gguf_weights(checkpoint_, names);
  for (const StoredWeight& weight : gguf_weights_) by_name_.push_back({weight.name, {.weight = &weight}});
}

void StoredTensors::add_tensors() {
  const auto replaced = replaced_names(quantized_);
  for (const TensorInfo& tensor : checkpoint_.tensors()) {
    if (!replaced.contains(tensor.name)) by_name_.push_back({tensor.name, {&tensor}});
  }
  for (const auto& [alias, name] : checkpoint_.ties()) {
    if (!replaced.contains(alias)) by_name_.push_back({alias, {checkpoint_.find(name)}});
  }
  for (const QuantizedWeight& each : quantized_.weights) {
    by_name_.push_back({each.weight.name, {.weight = &each.weight}});
  }
}

std::vector<at::Tensor> read_all(const std::vector<std::pair<Stored, at::ScalarType>>& wanted) {
  std::vector<at::Tensor> tensors;
  std::vector<TensorRead> reads;
  for (const auto& [stored, dtype] : wanted) {
    const bool is_fused = can_cast(stored.format().dtype, engine_dtype(dtype));
    const at::Tensor& tensor =
        tensors.emplace_back(at::empty(stored.shown_shape(), is_fused ? dtype : exact_dtype(stored.format())));
    if (tensor.numel() == 0) continue;
    const DType read_as = engine_dtype(tensor.scalar_type());
    if (stored.tensor != nullptr) {
      reads.push_back({stored.tensor, read_as, bytes_of(tensor)});
    } else {
      const std::uint64_t clamped = shown_values(*stored.weight).read_as({read_as}, 0, bytes_of(tensor), execution());
      warn_of_clamping(stored.name(), clamped, read_as);
    }
  }
  const std::vector<std::uint64_t> clamped = read_tensors(reads);
  for (std::size_t i = 0; i < reads.size(); ++i) warn_of_clamping(reads[i].tensor->name, clamped[i], reads[i].dtype);
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i] = tensors[i].to(wanted[i].second);
  return tensors;
}

}  // namespace headrace::libtorch

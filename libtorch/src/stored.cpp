#include "stored.h"

#include <ATen/ops/empty.h>

#include "convert.h"
#include "headrace/checkpoint_reader.h"

namespace headrace::libtorch {

std::vector<StoredRows> Stored::parts() const {
  return tensor != nullptr ? record_of(tensor->shape, tensor->format, {extent_of(*tensor)}) : weight->parts;
}

StoredTensors::StoredTensors(Checkpoint checkpoint, const std::vector<std::string>& own_names, const Rename& rename)
    : checkpoint_(std::move(checkpoint)) {
  if (gguf_metadata(checkpoint_) != nullptr) {
    weights_ = gguf_weights(checkpoint_, gguf_names_for(checkpoint_, own_names, rename));
    for (const StoredWeight& weight : weights_) by_name_.push_back({weight.name, {.weight = &weight}});
    return;
  }
  for (const TensorInfo& tensor : checkpoint_.tensors()) by_name_.push_back({tensor.name, {&tensor}});
  for (const auto& [alias, name] : checkpoint_.ties()) by_name_.push_back({alias, {checkpoint_.find(name)}});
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

// An open checkpoint's tensors, whichever kind of file they lie in.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <utility>
#include <vector>

#include "headrace/internal/gguf.h"
#include "headrace/internal/quantized_weights.h"
#include "headrace/libtorch/checkpoints.h"

namespace headrace::libtorch {

// One of the two pointers is set.
struct Stored {
  const std::string& name() const { return tensor != nullptr ? tensor->name : weight->name; }
  StorageFormat format() const { return tensor != nullptr ? tensor->format : weight->format; }
  const Shape& shown_shape() const { return tensor != nullptr ? tensor->shape : weight->shown_shape(); }
  // How the model sees the values, if that is not as they rest.
  const View* view() const { return weight != nullptr && weight->view ? &*weight->view : nullptr; }
  const Shape& shape() const { return tensor != nullptr ? tensor->shape : weight->shape; }
  std::vector<StoredRows> parts() const;

  const TensorInfo* tensor = nullptr;
  const StoredWeight* weight = nullptr;
};

class StoredTensors {
 public:
  // As the file has them.
  explicit StoredTensors(Checkpoint checkpoint);
  // As they suit a model with `own_names`, once `rename` has had them. A GGUF file's get fitting names, and quantized
  // weights take the place of their codes and scales, unless the model has those too.
  StoredTensors(Checkpoint checkpoint, const std::vector<std::string>& own_names, const Rename& rename);
  StoredTensors(const StoredTensors&) = delete;

  const Checkpoint& checkpoint() const { return checkpoint_; }
  // A tensor that is tied comes once more for each further name.
  const std::vector<std::pair<std::string, Stored>>& by_name() const { return by_name_; }
  // Those of a safetensors checkpoint that took the place of their codes.
  const QuantizedWeights& quantized() const { return quantized_; }

 private:
  void add_gguf_weights(GgufNames names);
  void add_tensors();

  Checkpoint checkpoint_;
  QuantizedWeights quantized_;
  std::vector<StoredWeight> gguf_weights_;
  std::vector<std::pair<std::string, Stored>> by_name_;
};

// As ordinary tensors of these dtypes. Those of safetensors files are read together, with their casts fused in.
std::vector<at::Tensor> read_all(const std::vector<std::pair<Stored, at::ScalarType>>& wanted);

}  // namespace headrace::libtorch

// A GGUF file of a known architecture. Asking it for something that is missing or makes no sense throws
// CheckpointError.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "gguf/metadata.h"
#include "gguf/stored_tensor.h"
#include "gguf/tensor_name.h"

namespace headrace::gguf {

struct Family;

// Converters have stored some tensors in several ways, and this class knows each in one. Experts are apart, as
// "blk.0.ffn_up.5.weight", and so are a block's queries, keys and values unless the model has them together.
class ModelFile : public Metadata {
 public:
  explicit ModelFile(const Checkpoint& checkpoint);

  const Family& family() const { return family_; }
  const std::map<std::string, StoredTensor, std::less<>>& tensors() const { return tensors_; }
  bool has(std::string_view name) const { return tensors_.contains(name); }
  const StoredTensor& tensor(std::string_view name) const;
  // These two are for a matrix.
  std::int64_t rows(std::string_view name) const { return matrix_shape(name)[0]; }
  std::int64_t columns(std::string_view name) const { return matrix_shape(name)[1]; }

  // The number that the metadata gives for the blocks whose names start with `prefix`, if the tensors bear it out.
  std::int64_t blocks(std::string_view prefix, std::int64_t claimed) const;
  // The size of one of a decoder's attention heads.
  std::int64_t head_size() const;
  std::int64_t heads() const { return count(".attention.head_count"); }
  std::int64_t key_heads() const { return count(".attention.head_count_kv", heads()); }

 private:
  const Shape& matrix_shape(std::string_view name) const;
  void add(std::string name, StoredTensor tensor);
  void add_experts(const TensorName& name, const StoredTensor& stack);
  void add_attention_inputs(const TensorName& name, const StoredTensor& together);

  const Family& family_;
  std::map<std::string, StoredTensor, std::less<>> tensors_;
};

}  // namespace headrace::gguf

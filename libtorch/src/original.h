// What a streamed model with quantized weights remembers of where they came from, for saving.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "model.h"
#include "stored.h"

namespace headrace::libtorch {

// The cells of the model's parameters share it. It keeps the files open, and holds no weight.
struct Original {
  // Whether the checkpoint still has all these tensors' values.
  bool describes(const std::vector<Member>& members) const;

  DType dtype;  // Of the weights before they were quantized.
  // The rest is set if a quantized checkpoint gave every tensor, under the model's own names.
  std::shared_ptr<const StoredTensors> tensors{};
  std::map<std::string, const Stored*> sources{};  // By each member's name.
  std::map<std::string, std::string> declaring_files{};
};

// Null if none of the members was streamed with quantized weights.
const Original* original_of(const std::vector<Member>& members);

}  // namespace headrace::libtorch

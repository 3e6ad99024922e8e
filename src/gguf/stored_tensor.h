// A tensor of a GGUF file or a run of its rows, and float32 values that are computed from such tensors.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "headrace/internal/records.h"

namespace headrace::gguf {

struct StoredTensor {
  static StoredTensor of(const TensorInfo& tensor) { return {tensor.shape, tensor.format, extent_of(tensor)}; }

  // Some entries of the first dimension. For a vector they must be whole blocks.
  StoredTensor entries(std::int64_t first, std::int64_t count) const;
  // One of them, without that dimension.
  StoredTensor entry(std::int64_t index) const;
  // As the rows of a weight whose rows have this many values.
  StoredRows as_rows(std::int64_t columns) const;
  // Reads them all, so it is for small tensors.
  std::vector<float> values() const;

  Shape shape;
  StorageFormat format;
  Extent extent;
};

// A float32 tensor that holds nothing. Its values come in runs of equal length, each of which `compute` makes when it
// is read, on any thread.
StoredTensor computed_tensor(Shape shape, std::int64_t runs, std::function<std::vector<float>(std::int64_t)> compute);

}  // namespace headrace::gguf

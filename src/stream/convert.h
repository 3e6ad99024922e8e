// What the conversions of all kinds of checkpoint share.
#pragma once

#include <filesystem>
#include <vector>

#include "headrace/checkpoint_writer.h"
#include "headrace/internal/stored_weight.h"

namespace headrace {

struct ToConvert {
  std::vector<TensorInfo> tensors;
  std::vector<StoredWeight> weights;  // They are written as a model sees them.
  DType wide_dtype = DType::kF32;     // For those of the weights that the options would leave in float32 unasked.
};

// Gives each its format by `options`, and saves them in bounded memory.
SaveResult save_converted(const ToConvert& source, const std::filesystem::path& folder, const ConvertOptions& options,
                          const SaveOptions& saving);

}  // namespace headrace

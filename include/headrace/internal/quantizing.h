// What int8 and int4 mean as a `storage_dtype`: which blocks each tensor gets. Everything here is a pure function.
#pragma once

#include <optional>
#include <string_view>

#include "headrace/error.h"
#include "headrace/internal/block_types.h"
#include "headrace/storage.h"

namespace headrace {

inline bool quantizes(std::optional<DType> storage_dtype) {
  return storage_dtype == DType::kI8 || storage_dtype == DType::kInt4;
}

// Null unless the format is a block_format.
const BlockLayout* block_layout_of(StorageFormat format);
// Whether the format is a block_format, and the shape has two dimensions or more, and rows of whole blocks.
bool fits_in_blocks(StorageFormat format, const Shape& shape);

// As choose_storage, which it is for every dtype but int8 and int4. For those, the name tells what the tensor does.
// A checkpoint has nothing else to tell it by, so a model's tensors are judged the same way, and get the same formats.
StorageFormat choose_storage_by_name(std::string_view name, StorageFormat current, const Shape& shape,
                                     std::optional<DType> requested, Sensitivity sensitivity = Sensitivity::kNone);

// That of float16, in which blocks hold their scales and offsets.
inline constexpr float kLargestQuantizedMagnitude = 65504;

// A value is not finite, or is larger than that. Clamping it would turn the rest of its block into zeros.
class UnquantizableValue : public ArgumentError {
 public:
  // Code that knows the tensor's name catches the error, and throws it again with the name.
  explicit UnquantizableValue(std::string_view name = {});
};

}  // namespace headrace

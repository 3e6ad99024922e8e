#include "headrace/internal/saved_format.h"

#include <algorithm>

namespace headrace {
namespace {

bool is_plain(StorageFormat format) { return format == StorageFormat{format.dtype}; }

StorageFormat own_format(const TensorToSave& tensor, bool keeps_encodings) {
  const StorageFormat shown{tensor.shown_dtype};
  if (!tensor.stored || !holds_exactly(tensor.shown_dtype, *tensor.stored)) return shown;
  // Files encode only matrices, of which a vector may be a view, and only as scaled fp8.
  const bool may_be_encoded = keeps_encodings && tensor.shape.size() > 1 && tensor.stored->scaled;
  return may_be_encoded || is_plain(*tensor.stored) ? *tensor.stored : shown;
}

}  // namespace

std::vector<StorageFormat> saved_formats(std::span<const TensorToSave> tensors, std::optional<DType> storage_dtype) {
  const bool keeps_encodings = storage_dtype || std::ranges::none_of(tensors, &TensorToSave::was_widened);
  std::vector<StorageFormat> formats;
  formats.reserve(tensors.size());
  for (const TensorToSave& tensor : tensors) {
    formats.push_back(
        choose_storage(own_format(tensor, keeps_encodings), tensor.shape, storage_dtype, tensor.sensitivity));
  }
  return formats;
}

}  // namespace headrace

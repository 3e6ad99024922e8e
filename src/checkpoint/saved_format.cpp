#include "headrace/internal/saved_format.h"

#include <algorithm>

#include "base/parallel.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/quantizing.h"

namespace headrace {
namespace {

bool is_quantized_by_others(const TensorToSave& tensor) {
  if (!tensor.stored || tensor.stored->codec == nullptr) return false;
  return tensor.is_from_gguf || block_layout_of(*tensor.stored) == nullptr;
}

StorageFormat own_format(const TensorToSave& tensor, bool keeps_scaled, bool keeps_blocks) {
  const StorageFormat shown{tensor.shown_dtype};
  if (!tensor.stored) return shown;
  // Blocks are kept whatever dtype shows them: loaded in that dtype again, they give the same values.
  if (keeps_blocks && fits_in_blocks(*tensor.stored, tensor.shape)) return *tensor.stored;
  if (!holds_exactly(tensor.shown_dtype, *tensor.stored)) return shown;
  // Files encode only matrices, of which a vector may be a view.
  const bool stays_scaled = keeps_scaled && tensor.shape.size() > 1 && tensor.stored->scaled;
  return stays_scaled || is_plain(*tensor.stored) ? *tensor.stored : shown;
}

}  // namespace

std::vector<StorageFormat> saved_formats(std::span<const TensorToSave> tensors, std::optional<DType> storage_dtype) {
  const bool keeps_scaled = storage_dtype || std::ranges::none_of(tensors, &TensorToSave::was_widened);
  const bool keeps_blocks =
      storage_dtype ? quantizes(storage_dtype) : keeps_scaled && std::ranges::none_of(tensors, is_quantized_by_others);
  std::vector<StorageFormat> formats;
  formats.reserve(tensors.size());
  for (const TensorToSave& tensor : tensors) {
    formats.push_back(choose_storage_by_name(tensor.name, own_format(tensor, keeps_scaled, keeps_blocks), tensor.shape,
                                             storage_dtype, tensor.sensitivity));
  }
  return formats;
}

StorageFormat format_to_convert(const StoredWeight& weight, std::optional<DType> storage_dtype) {
  const auto is_as_whole = [&](const StoredRows& part) { return part.format == weight.format; };
  const bool keeps_blocks = quantizes(storage_dtype) && !weight.view && fits_in_blocks(weight.format, weight.shape) &&
                            std::ranges::all_of(weight.parts, is_as_whole);
  return keeps_blocks ? weight.format : StorageFormat{weight.dtype};
}

int threads_to_convert(StorageFormat format) { return block_layout_of(format) != nullptr ? usable_cores() : 1; }

}  // namespace headrace

// The format in which each of a model's tensors is saved. Every front end follows this one rule.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/checkpoint_writer.h"
#include "headrace/internal/stored_weight.h"
#include "headrace/storage.h"

namespace headrace {

struct TensorToSave {
  DType shown_dtype = DType::kF32;  // The dtype that the program sees.
  Shape shape;
  std::optional<StorageFormat> stored{};  // How a streamed weight rests. An ordinary tensor has none.
  bool was_widened = false;               // An edit has moved the weight out of an encoded format, such as scaled fp8.
  Sensitivity sensitivity = Sensitivity::kNone;
  std::string name{};
  bool is_from_gguf = false;   // See rests_in_gguf_file. It matters only for a weight in blocks.
  bool rests_in_file = false;  // It is streamed from the checkpoint, as that has it.
};

// One format for each tensor. A streamed weight is saved as it rests if the dtype that it shows holds that exactly, and
// otherwise in that dtype. If one weight was widened, none is saved in an encoded format, since a checkpoint that is
// partly encoded would be neither small nor readable by other libraries. Nor are blocks kept beside weights that
// were quantized elsewhere, as in a GGUF file. A `storage_dtype` overrides both, and is applied as by
// choose_storage_by_name. Throws ArgumentError.
std::vector<StorageFormat> saved_formats(std::span<const TensorToSave> tensors, std::optional<DType> storage_dtype);

// The format that `convert` gives each tensor of a checkpoint, with no model to ask.
std::vector<StorageFormat> converted_formats(std::span<const TensorInfo> tensors, const ConvertOptions& options);
// What to give converted_formats for such a weight: its blocks if they may be copied, and otherwise its dtype.
StorageFormat format_to_convert(const StoredWeight& weight, std::optional<DType> storage_dtype);
// One thread casts as fast as a disk writes, but the search for blocks' scales takes every core.
int threads_to_convert(StorageFormat format);

}  // namespace headrace

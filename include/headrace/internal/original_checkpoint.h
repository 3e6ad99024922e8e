// What saving needs to know of the checkpoint that a model with quantized weights was loaded from.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/internal/saved_format.h"

namespace headrace {

// The texts of the files in a folder that declare quantization, by name. config.json is among them if it does.
// `replaced` is as for declared_in_folder.
std::map<std::string, std::string> declaring_files(const std::filesystem::path& folder,
                                                   const std::map<std::string, std::filesystem::path>& replaced = {});

// Removes those files but config.json and the `companions` of the weights that have taken the place of theirs.
void remove_declaring_files(const std::filesystem::path& folder, const std::map<std::string, std::string>& companions);

// The files to save in `folder` beside weights that are no longer quantized: `companions`, with a config.json that
// declares nothing. Throws CheckpointError for a variant, if the folder's other weights still need their declaration.
std::map<std::string, std::string> undeclared(const std::filesystem::path& folder,
                                              std::map<std::string, std::string> companions, std::string_view variant);

// The dtype that the folder's config.json gives the model, or else its text model, if a model can compute in it.
std::optional<DType> configured_dtype(const std::filesystem::path& folder,
                                      const std::map<std::string, std::filesystem::path>& replaced = {});

// What a model was in before it was quantized: as configured, or else as its layout shows, or else as most of the
// values are that were left in plain floats. With none of these it is bfloat16.
DType original_dtype(std::optional<DType> configured, std::optional<DType> shown,
                     std::span<const std::pair<StorageFormat, Shape>> tensors);

// As saved_formats, for a model whose weights had the dtype `original` before they were quantized. Decoding and editing
// widen weights to the compute dtype, and this takes them back. Those that rest in a file in a plain dtype keep that.
std::vector<StorageFormat> formats_in_original_dtype(std::span<const TensorToSave> tensors,
                                                     std::optional<DType> storage_dtype, DType original);

}  // namespace headrace

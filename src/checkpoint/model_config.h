// What the engine needs from config.json and the other JSON files beside a checkpoint.
#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "headrace/checkpoint_writer.h"

namespace headrace {

inline const std::string kConfigName = "config.json";

// Null unless the text is a JSON object, nested no deeper than a header may be. Python's NaN and Infinity are read as
// null.
nlohmann::json parse_json_object(std::string_view text);
// Empty if the file is missing or cannot be read.
std::string read_json_text(const std::filesystem::path& path, const FileSystem& file_system);
// Also null if the file is missing or cannot be read, since tensors can be used without it.
nlohmann::json read_json_object(const std::filesystem::path& path, const FileSystem& file_system);

// Null unless `object` is one and has the key.
const nlohmann::json& member(const nlohmann::json& object, std::string_view key);
// False for null, false, zero and whatever is empty.
bool is_set(const nlohmann::json& value);

// A JSON object's text without some entries, at any depth. The outermost entries have the depth 1, and `value` is text
// too. The rest stays as it was. Text that is no JSON object is returned whole.
using EntryTest = std::function<bool(int depth, std::string_view key, std::string_view value)>;
std::string without_entries(std::string_view text, const EntryTest& is_unwanted);

// The file that the folder's config.json names as `transformers_weights`, which transformers then loads in place of
// model.safetensors. Throws CheckpointError if it lies outside the folder.
std::optional<std::filesystem::path> weights_named_by_config(const std::filesystem::path& folder,
                                                             const FileSystem& file_system);

// The options, with a config.json among the companions that names no other weights file, if one would hide this save.
SaveOptions without_named_weights(const std::filesystem::path& folder, SaveOptions options);

}  // namespace headrace

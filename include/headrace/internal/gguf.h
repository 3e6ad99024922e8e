// GGUF files as models: their metadata, and the weights and the configuration that transformers' classes expect.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "headrace/checkpoint.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/internal/stored_weight.h"

namespace headrace {

// Text need not be UTF-8. An array of booleans holds zeros and ones.
using GgufValue = std::variant<bool, std::int64_t, double, std::string, std::vector<std::int64_t>, std::vector<double>,
                               std::vector<std::string>>;
using GgufMetadata = std::map<std::string, GgufValue, std::less<>>;

// Whether Checkpoint::open would take the path for a GGUF file, by its extension or else by its first bytes.
bool is_gguf_file(const std::filesystem::path& path, FileSystem* file_system = nullptr);

// Null unless the checkpoint is a GGUF file. The result lives as long as the checkpoint.
const GgufMetadata* gguf_metadata(const Checkpoint& checkpoint);

// Whether its architecture is one whose names and configuration are known here.
bool has_gguf_family(const Checkpoint& checkpoint);
// Whether it is a file for llama.cpp, of any architecture. Those of image models have no configuration.
bool is_gguf_language_model(const Checkpoint& checkpoint);

enum class GgufNames : std::uint8_t {
  kStored,     // The file's own, with its own order of rows.
  kModel,      // Those of transformers' classes, which stack their experts.
  kPublished,  // Those of the safetensors checkpoints that such files are made from.
};

// These throw CheckpointError. Names other than the stored ones, and the configuration, need a known architecture.
std::vector<StoredWeight> gguf_weights(const Checkpoint& checkpoint, GgufNames names);
// The names that suit a model whose own tensors have these: the stored ones if they give it most of those, after
// `rename` if there is one, or if the model has none.
GgufNames gguf_names_for(const Checkpoint& checkpoint, const std::vector<std::string>& own_names,
                         const std::function<std::string(const std::string&)>& rename = {});
// The text of config.json, and of generation_config.json for a model that generates.
std::map<std::string, std::string> gguf_configuration(const Checkpoint& checkpoint);

// What convert_checkpoint does with a GGUF file.
SaveResult convert_gguf(const Checkpoint& source, const std::filesystem::path& folder, const ConvertOptions& options);

}  // namespace headrace

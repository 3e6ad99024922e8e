// Writing safetensors checkpoints, so that no failure or crash leaves a mixture of an old one and a new one.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "headrace/checkpoint_files.h"
#include "headrace/progress.h"

namespace headrace {

// Fills `destination` with a tensor's stored bytes from `offset` on, and returns how many values it had to clamp. Both
// are whole elements, or whole rows of a scaled tensor. It is called in order, on the thread that saves.
using ByteWriter = std::function<std::uint64_t(std::uint64_t offset, std::span<std::byte> destination)>;

struct OutgoingTensor {
  std::string name;
  StorageFormat format;
  Shape shape;
  std::function<ByteWriter()> open;  // Called when the tensor's turn comes, so that only one need exist at a time.
};

struct SaveOptions {
  std::uint64_t max_shard_bytes = 5'000'000'000;  // A larger tensor gets a shard of its own.
  std::string variant;
  std::string stem{kTransformersStem};
  std::map<std::string, std::string> metadata;    // "format" is "pt" unless it is given.
  std::map<std::string, std::string> ties;        // Further names for tensors: see Checkpoint::ties.
  std::map<std::string, std::string> companions;  // Small files that change with the weights, such as config.json.
  FileSystem* file_system = nullptr;
  Progress progress;
};

struct SaveResult {
  std::filesystem::path path;                    // The single file, or the index.
  std::map<std::string, std::uint64_t> clamped;  // For each tensor that had such values.
  std::vector<std::string> warnings{};           // About other files in the folder, to be shown to the user.
};

// Replaces the checkpoint of this stem and variant in `folder`, and removes no other file. Returns once it is on the
// disk. It takes about 16 MiB of memory, and waits for another save into the same folder to end. A save that
// `progress` starts, as a signal handler would, goes ahead at once, and the outer one then replaces it.
// Throws CheckpointError, before it writes, if an older file in the folder would be loaded instead or on top.
SaveResult save_checkpoint(const std::filesystem::path& folder, std::span<const OutgoingTensor> tensors,
                           const SaveOptions& options = {});

// The companions that belong with this checkpoint but still lie under a temporary name, because a save was killed just
// after the weights were switched. From the proper name to the path. The next save puts them in place.
std::map<std::string, std::filesystem::path> pending_companions(const Checkpoint& checkpoint,
                                                                FileSystem* file_system = nullptr);

struct ConvertOptions {
  std::optional<DType> storage_dtype;  // Applied as by choose_storage.
  std::vector<std::string> keep_wide;  // Tensors with one of these among the parts of their name are not narrowed.
  std::uint64_t max_shard_bytes = 5'000'000'000;
  std::string variant;  // To write.
  Progress progress;
};

// Saves a checkpoint again in bounded memory. The configuration, tokenizer, code and adapter beside it go along.
// A GGUF file is dequantized, by default to float32, and gets the names and the configuration that transformers reads.
// A quantized checkpoint is copied as it is, or with a storage dtype becomes an ordinary one.
SaveResult convert_checkpoint(const Checkpoint& source, const std::filesystem::path& folder,
                              const ConvertOptions& options = {});

}  // namespace headrace

// Finding and reading safetensors checkpoints and GGUF files, in place.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/dtype.h"
#include "headrace/file_system.h"
#include "headrace/storage.h"

namespace headrace {

// Where one tensor lies. The range is known to be inside the file and to match the shape.
struct TensorInfo {
  std::string name;
  StorageFormat format;
  Shape shape;  // Of the values, whether or not scales lie among them.
  std::shared_ptr<const File> file;
  std::uint64_t offset = 0;  // From the start of the file.
  std::uint64_t bytes = 0;
};

struct OpenOptions {
  std::string variant{};              // Such as "fp16". Empty for the default weights.
  FileSystem* file_system = nullptr;  // Null for the local one. It must outlive the checkpoint's files.
  std::string stem{};                 // The only stem to look for in a folder (see checkpoint_files.h). Empty for any.
};

namespace detail {
struct CheckpointAccess;
}  // namespace detail

// A validated checkpoint whose files are open. It is immutable, cheap to copy and thread-safe.
class Checkpoint {
 public:
  // Opens a safetensors file, a shard index, a folder that holds either, or a GGUF file with all its parts, and checks
  // every header. A GGUF file's tensors have its own names and order of rows. Throws CheckpointError.
  static Checkpoint open(const std::filesystem::path& path, const OpenOptions& options = {});

  // The file or index that was chosen.
  const std::filesystem::path& path() const;
  // In the order of their bytes, file by file.
  const std::vector<TensorInfo>& tensors() const;
  // Null if there is no such tensor.
  const TensorInfo* find(std::string_view name) const;
  // The headers' `__metadata__`. Where shards disagree, the first wins. The entries that describe scaled
  // tensors and ties are left out. A GGUF file's values are given as text, in which a long array is only counted.
  const std::map<std::string, std::string>& metadata() const;
  // Further names of tensors that are stored once: from each such name to the stored tensor's.
  const std::map<std::string, std::string>& ties() const;
  std::uint64_t total_bytes() const;

 private:
  friend struct detail::CheckpointAccess;
  struct Contents;
  explicit Checkpoint(std::shared_ptr<const Contents> contents);
  std::shared_ptr<const Contents> contents_;
};

}  // namespace headrace

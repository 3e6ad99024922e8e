// Opening a GGUF file, with its other parts if it is split.
#pragma once

#include <filesystem>

#include "checkpoint/json.h"
#include "headrace/internal/gguf.h"

namespace headrace {

struct GgufFiles {
  std::filesystem::path first_part;
  Header header;  // The tensors have their files. The metadata is summed up as text.
  GgufMetadata metadata;
};

// `path` may be any of the parts. Throws CheckpointError.
GgufFiles open_gguf(const std::filesystem::path& path, const FileSystem& file_system);

}  // namespace headrace

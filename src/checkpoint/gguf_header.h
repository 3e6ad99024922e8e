// The start of a GGUF file: everything that is checked before its data is trusted. There is no I/O here.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/internal/block_types.h"
#include "headrace/internal/gguf.h"

namespace headrace {

inline constexpr std::string_view kGgufMagic = "GGUF";

inline constexpr std::uint64_t kLargestGgufHeaderBytes = 100'000'000;
inline constexpr std::uint64_t kMostGgufTensors = 1 << 20;
inline constexpr std::uint64_t kMostGgufKeys = 1 << 16;
inline constexpr std::uint64_t kMostGgufElements = 1 << 22;  // Of all the metadata's arrays together.
inline constexpr std::uint64_t kHighestGgufRank = 8;

struct GgufTensor {
  std::string name;
  Shape shape;                          // In PyTorch's order, which is the reverse of the file's.
  DType dtype = DType::kF32;            // Unless it has blocks.
  const BlockLayout* blocks = nullptr;  // The last dimension is a whole number of them.
  std::uint64_t offset = 0;             // From the start of the file.
  std::uint64_t bytes = 0;
};

struct GgufHeader {
  GgufMetadata metadata;
  std::vector<GgufTensor> tensors;  // In the order of their bytes, which lie inside the file and do not overlap.
};

// Returns the file's first bytes, at least as many as are asked for. It is never asked for more than the file has.
using FileStart = std::function<std::string_view(std::uint64_t bytes)>;

// Throws CheckpointError, with `label` for the file.
GgufHeader parse_gguf_header(const FileStart& start, std::uint64_t file_bytes, std::string_view label);

// The value as one text, in which a long array is only counted.
std::string summary_of(const GgufValue& value);

}  // namespace headrace

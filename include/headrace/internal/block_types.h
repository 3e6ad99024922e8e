// The tensor types of GGUF files. Everything here is a pure function.
#pragma once

#include <cstdint>
#include <string_view>

namespace headrace {

// The quantized types that headrace reads, with the numbers that files give them.
enum class BlockType : std::uint8_t {
  kQ40 = 2,
  kQ41 = 3,
  kQ50 = 6,
  kQ51 = 7,
  kQ80 = 8,
  kQ2K = 10,
  kQ3K = 11,
  kQ4K = 12,
  kQ5K = 13,
  kQ6K = 14,
  kIq4Nl = 20,
  kIq4Xs = 23,
  kMxfp4 = 39,
};

// A block holds some consecutive values of one row, together with their scales.
struct BlockLayout {
  BlockType type;
  std::string_view name;
  int values;
  int bytes;
};

inline constexpr BlockLayout kBlockLayouts[] = {
    {BlockType::kQ40, "Q4_0", 32, 18},     {BlockType::kQ41, "Q4_1", 32, 20},
    {BlockType::kQ50, "Q5_0", 32, 22},     {BlockType::kQ51, "Q5_1", 32, 24},
    {BlockType::kQ80, "Q8_0", 32, 34},     {BlockType::kQ2K, "Q2_K", 256, 84},
    {BlockType::kQ3K, "Q3_K", 256, 110},   {BlockType::kQ4K, "Q4_K", 256, 144},
    {BlockType::kQ5K, "Q5_K", 256, 176},   {BlockType::kQ6K, "Q6_K", 256, 210},
    {BlockType::kIq4Nl, "IQ4_NL", 32, 18}, {BlockType::kIq4Xs, "IQ4_XS", 256, 136},
    {BlockType::kMxfp4, "MXFP4", 32, 17},
};

// Null if `number` is not that of a block type.
constexpr const BlockLayout* find_block_layout(std::uint32_t number) {
  for (const BlockLayout& layout : kBlockLayouts) {
    if (static_cast<std::uint32_t>(layout.type) == number) return &layout;
  }
  return nullptr;
}

}  // namespace headrace

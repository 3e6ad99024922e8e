// bitsandbytes divides the flattened weight into blocks, and the codecs work in rows. These give its tensors as rows,
// computing them as they are read wherever the stored bytes will not do.
#pragma once

#include <cstdint>
#include <optional>

#include "headrace/weight_store.h"

namespace headrace::quantized {

// With double quantization a block's scale is `table[byte] * scales[block / block_size] + offset`.
struct NestedScales {
  Extent table;   // 256 of float32.
  Extent scales;  // Of float32.
  std::int64_t block_size = 0;
  float offset = 0;
};

struct BlockScales {
  Extent stored;  // One for each block: a float32, or a byte if they are nested.
  std::int64_t block_size = 0;
  std::optional<NestedScales> nested{};
};

// One float32 for each group of a weight with `values` values. `group_size` divides both that and the size of a block.
Extent scales_of_groups(BlockScales blocks, std::int64_t values, std::int64_t group_size);

// Codes of 4 bits, with each row beginning at a byte.
Extent codes_in_rows(const Extent& codes, std::int64_t rows, std::int64_t columns);

}  // namespace headrace::quantized

#pragma once

#include <cstddef>
#include <span>

#include "headrace/internal/block_types.h"

namespace headrace {

// Writes a row as blocks. False, with nothing written, if headrace only reads the type. Throws UnquantizableValue, and
// ArgumentError unless the row is whole blocks.
bool encode_blocks(const BlockLayout& layout, std::span<const float> row, std::byte* blocks);

}  // namespace headrace

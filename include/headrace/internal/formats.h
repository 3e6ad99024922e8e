// The formats that need a codec of their own. Equal arguments give equal formats, which last as long as the process.
// Every function is thread-safe.
#pragma once

#include <cstdint>
#include <string_view>

#include "headrace/internal/block_types.h"
#include "headrace/storage.h"

namespace headrace {

// Rows of whole blocks. Its encoding has the type's name.
StorageFormat block_format(BlockType type);

// The rows of attention heads whose two halves are stored in turns, as rotary embeddings pair them: row `s * half + p`
// of a head is its stored row `2 * p + s`. `stored` is a block format or a floating-point dtype, and `head_rows` is
// even. The encoding has one plane, whose blocks span a head.
StorageFormat paired_rows_format(StorageFormat stored, std::int64_t head_rows);

// A weight whose even and odd rows are stored as two matrices, in block formats or floating-point dtypes. Those are the
// encoding's two planes, whose blocks span two rows.
StorageFormat alternating_rows_format(StorageFormat even, StorageFormat odd);

// The format whose encoding has this name, which is how formats pass between processes. Throws ArgumentError.
StorageFormat format_named(std::string_view name);

}  // namespace headrace

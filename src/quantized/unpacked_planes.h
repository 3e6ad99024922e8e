// Packed integers as int8, which are computed as they are read. They serve the few layouts that have no codec of their
// own, which then take a byte a value in memory. A packed integer is its value plus 2^(bits - 1).
#pragma once

#include <cstdint>

#include "headrace/weight_store.h"

namespace headrace::quantized {

// Each row is a stream of bits in whole 32-bit words.
Extent unpacked_rows(const Extent& words, int bits, std::int64_t rows, std::int64_t columns);

// Each column of each matrix is such a stream.
Extent unpacked_columns(const Extent& words, int bits, std::int64_t matrices, std::int64_t rows, std::int64_t columns);

}  // namespace headrace::quantized

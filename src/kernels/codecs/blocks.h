#pragma once

#include <cstdint>

#include "headrace/internal/codec.h"

namespace headrace {

// As Codec::add_integer_product, for whole rows in a block format. Row r's output is column `outputs[r]` of `y`, or
// column r if `outputs` is null. The rows may be the left part of wider ones.
void add_block_product(const RoundedMatrix& x, const EncodedRows& weight, const std::int64_t* outputs, const Matrix& y);

}  // namespace headrace

// The product of one row with an [in, out] weight whose rows are short.
//
// Each output takes its terms in the order of the weight's rows, so threads normally divide the columns. A thread then
// reads a short piece of every row, which memory delivers at half its speed or less. In a relay, each thread instead
// loads a block of whole rows into its own cache, and then adds that block's terms when its turn comes. One thread
// multiplies while the others load, and the order of the terms is the same.
#pragma once

#include <cstdint>

#include "headrace/kernels.h"

namespace headrace {

// Whether a relay can be faster than dividing the columns. It looks at no values.
bool suits_relay(std::int64_t x_rows, const StoredMatrix& weight, int threads);

// multiply_add for kInOut, where `x` has one row and the weight has neither scales nor gaps between its rows.
void multiply_in_relay(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y, int threads);

}  // namespace headrace

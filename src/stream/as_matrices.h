// Stored rows as the plain matrices that a BLAS takes.
#pragma once

#include <algorithm>
#include <span>

#include "headrace/internal/codec.h"
#include "headrace/kernels.h"

namespace headrace::detail {

// Calls `use(matrix, first_row)` with the rows in `dtype`, whose values are of type `Value`. Rows of another format are
// converted, as many at a time as `scratch` holds. False, with nothing done, if that is none.
template <typename Value, typename Use>
bool as_matrices(const EncodedRows& part, DType dtype, std::span<std::byte> scratch, int threads, const Use& use) {
  using Plain = BasicMatrix<const Value>;
  if (part.codec->format() == StorageFormat{dtype}) {
    const Value* const values = reinterpret_cast<const Value*>(part.planes[0]) + part.first_column;
    use(Plain{values, part.rows, part.columns, part.row_length}, 0);
    return true;
  }
  const auto step = static_cast<std::int64_t>(scratch.size() / (part.columns * sizeof(Value)));
  if (step == 0) return false;
  for (std::int64_t row = 0; row < part.rows; row += step) {
    const std::int64_t count = std::min(step, part.rows - row);
    part.codec->convert(part.with_rows(row, count), scratch.data(), {dtype}, threads, Overflow::kAsPyTorch);
    use(Plain{reinterpret_cast<const Value*>(scratch.data()), count, part.columns, part.columns}, row);
  }
  return true;
}

}  // namespace headrace::detail

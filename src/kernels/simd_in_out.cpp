// y += x @ weight, as sums of the weight's rows.
#include <algorithm>

#include "kernels/simd.h"
#include "kernels/stored_matrix.h"

namespace headrace::simd {

void add_weighted_rows(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  constexpr std::int64_t kBlock = 1024;
  float wide[kBlock];
  for (std::int64_t row = 0; row < weight.rows; ++row) {
    for (std::int64_t first = 0; first < weight.columns; first += kBlock) {
      const std::int64_t count = std::min(kBlock, weight.columns - first);
      widen(row_data(weight, row) + first * element_bytes(weight.dtype), weight.dtype, row_scale(weight, row), wide,
            count);
      for (std::int64_t i = 0; i < x.rows; ++i) {
        const float factor = x.data[i * x.row_stride + row];
        for (std::int64_t c = 0; c < count; ++c) y.data[i * y.row_stride + first + c] += factor * wide[c];
      }
    }
  }
}

}  // namespace headrace::simd

#include "kernels/rounded_matrix.h"

#include "base/arithmetic.h"
#include "kernels/simd.h"
#include "kernels/split.h"

namespace headrace {

RoundedMatrix::RoundedMatrix(const ConstMatrix& x, int threads, bool evens_first)
    : exact_(x),
      evens_first_(evens_first),
      groups_(
          std::make_unique_for_overwrite<RoundedGroup[]>(x.rows * divide_up(x.columns, kStripValues) * kStripGroups)) {
  split_over_threads(x.rows, 1, x.rows * x.columns, threads, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      for (std::int64_t column = 0; column < x.columns; column += kStripValues) {
        const std::int64_t count = std::min<std::int64_t>(kStripValues, x.columns - column) / kGroupValues;
        simd::round_groups(x.data + row * x.row_stride + column, count, evens_first, &groups_[index_of(row, column)]);
      }
    }
  });
}

bool takes_rounded(const Codec& codec, Orientation orientation) {
  return codec.has_integer_product() && codec.integer_inputs().orientation == orientation &&
         simd::has_integer_kernels();
}

}  // namespace headrace

#include "headrace/internal/encoding.h"

#include <numeric>

#include "base/arithmetic.h"
#include "formats/families.h"
#include "headrace/internal/codec.h"

namespace headrace {

std::uint64_t Plane::stride(std::int64_t columns) const {
  return (block_columns == 1 ? columns : divide_up(columns, block_columns)) * block_bytes + trailing_bytes;
}

ByteRange Plane::bytes_of(std::int64_t first_row, std::int64_t rows, std::int64_t columns) const {
  const std::uint64_t first = first_row / block_rows;
  const std::uint64_t end = rows == 0 ? first : divide_up(first_row + rows, block_rows);
  return {first * stride(columns), (end - first) * stride(columns)};
}

std::int64_t Encoding::row_step() const { return planes[0].block_rows; }

std::int64_t Encoding::column_step() const {
  std::int64_t step = 1;
  for (const Plane& plane : planes) {
    if (plane.block_columns != kWholeDimension) step = std::lcm(step, plane.block_columns);
  }
  return step;
}

std::uint64_t Encoding::shared_bytes(std::int64_t columns) const {
  std::uint64_t bytes = 0;
  for (const Plane& plane : planes) bytes += plane.block_rows == kWholeDimension ? plane.stride(columns) : 0;
  return bytes;
}

const Encoding& encoding_of(StorageFormat format) {
  if (format.codec != nullptr) return format.codec->encoding();
  return format.scaled ? row_scaled_encoding(format.dtype) : dense_encoding(format.dtype);
}

std::int64_t row_length(StorageFormat format, const Shape& shape) {
  if (format.codec == nullptr || shape.empty()) return row_length(shape);
  // Blocks are laid along the last dimension, however short it is, unless they cannot fill it, as in a convolution.
  const Encoding& encoding = format.codec->encoding();
  return encoding.is_row_by_row() && shape.back() % encoding.column_step() != 0 ? row_length(shape) : shape.back();
}

std::int64_t unit_values(StorageFormat format, const Shape& shape) {
  return is_plain(format) ? 1 : row_length(format, shape);
}

}  // namespace headrace

// Finding one's way in a StoredMatrix.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "headrace/kernels.h"

namespace headrace {

inline bool is_kernel_fp8(DType dtype) { return dtype == DType::kF8E4M3 || dtype == DType::kF8E5M2; }

// Throws ArgumentError if its sizes are negative, or if it has scales without being fp8.
void check_layout(const StoredMatrix& matrix);

inline const std::byte* row_data(const StoredMatrix& matrix, std::int64_t row) {
  return static_cast<const std::byte*>(matrix.data) + row * matrix.row_stride * element_bytes(matrix.dtype);
}

inline StoredMatrix block_of(const StoredMatrix& matrix, std::int64_t first_row, std::int64_t rows,
                             std::int64_t first_column, std::int64_t columns) {
  const auto* const scale = static_cast<const std::byte*>(matrix.scale);
  return {row_data(matrix, first_row) + first_column * element_bytes(matrix.dtype),
          matrix.dtype,
          rows,
          columns,
          matrix.row_stride,
          scale == nullptr ? nullptr : scale + first_row * matrix.row_stride};
}

inline float row_scale(const StoredMatrix& matrix, std::int64_t row) {
  float scale = 1;
  if (matrix.scale != nullptr) {
    std::memcpy(&scale, static_cast<const std::byte*>(matrix.scale) + row * matrix.row_stride, sizeof scale);
  }
  return scale;
}

}  // namespace headrace

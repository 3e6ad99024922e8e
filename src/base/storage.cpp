#include "headrace/storage.h"

#include <fmt/format.h>

#include "headrace/error.h"

namespace headrace {
namespace {

bool is_fp8(DType dtype) { return dtype == DType::kF8E4M3 || dtype == DType::kF8E5M2; }

bool is_storage_dtype(DType dtype) {
  return is_fp8(dtype) || dtype == DType::kF16 || dtype == DType::kBF16 || dtype == DType::kF32;
}

}  // namespace

std::uint64_t stored_row_bytes(StorageFormat format, std::int64_t columns) {
  return static_cast<std::uint64_t>(columns * element_bytes(format.dtype) + (format.scaled ? kScaleBytes : 0));
}

std::uint64_t stored_bytes(StorageFormat format, const Shape& shape) {
  const std::int64_t count = element_count(shape);
  if (count == 0) return 0;
  const std::int64_t columns = row_length(shape);
  return static_cast<std::uint64_t>(count / columns) * stored_row_bytes(format, columns);
}

bool holds_exactly(DType dtype, StorageFormat format) {
  if (format.scaled) return element_bytes(dtype) >= kScaleBytes;
  return dtype == format.dtype || element_bytes(dtype) > element_bytes(format.dtype);
}

void check_storage_dtype(DType dtype) {
  if (is_storage_dtype(dtype)) return;
  throw ArgumentError(
      fmt::format("Weights cannot be stored as {}. Use float32, bfloat16, float16, float8_e4m3fn or float8_e5m2.",
                  dtype_name(dtype)));
}

StorageFormat choose_storage(StorageFormat current, const Shape& shape, std::optional<DType> requested,
                             Sensitivity sensitivity) {
  if (!requested) return current;
  check_storage_dtype(*requested);
  if (*requested == current.dtype || !(is_storage_dtype(current.dtype) || current.dtype == DType::kF64)) return current;
  if (sensitivity == Sensitivity::kKeepWide && *requested != DType::kF32) return current;
  if (sensitivity == Sensitivity::kOutputTable && is_fp8(*requested)) {
    return element_bits(current.dtype) > 16 ? StorageFormat{DType::kF16} : current;
  }
  const bool narrower = element_bits(*requested) < element_bits(current.dtype) || is_fp8(*requested);
  if (narrower && *requested != DType::kF32 && (shape.size() < 2 || element_count(shape) == 0)) return current;
  return {*requested, is_fp8(*requested)};
}

}  // namespace headrace

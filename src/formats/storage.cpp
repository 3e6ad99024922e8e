#include "headrace/storage.h"

#include <fmt/format.h>

#include "base/arithmetic.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/quantizing.h"

namespace headrace {
namespace {

bool is_fp8(DType dtype) { return dtype == DType::kF8E4M3 || dtype == DType::kF8E5M2; }

bool is_storage_dtype(DType dtype) {
  return is_fp8(dtype) || dtype == DType::kF16 || dtype == DType::kBF16 || dtype == DType::kF32;
}

}  // namespace

std::uint64_t stored_row_bytes(StorageFormat format, std::int64_t columns) {
  std::uint64_t bytes = 0;
  for (const Plane& plane : encoding_of(format).planes) bytes += divide_up(plane.stride(columns), plane.block_rows);
  return bytes;
}

std::uint64_t stored_bytes(StorageFormat format, const Shape& shape) {
  const std::int64_t count = element_count(shape);
  if (count == 0) return 0;
  const std::int64_t columns = row_length(format, shape);
  std::uint64_t bytes = 0;
  for (const Plane& plane : encoding_of(format).planes) bytes += plane.bytes_of(0, count / columns, columns).bytes;
  return bytes;
}

bool holds_exactly(DType dtype, StorageFormat format) {
  if (!is_plain(format)) return element_bytes(dtype) >= element_bytes(value_dtype(format));
  return dtype == format.dtype || element_bytes(dtype) > element_bytes(format.dtype);
}

void check_storage_dtype(DType dtype) {
  if (is_storage_dtype(dtype) || quantizes(dtype)) return;
  throw ArgumentError(fmt::format(
      "Weights cannot be stored as {}. Use float32, bfloat16, float16, float8_e4m3fn, float8_e5m2, int8 or int4.",
      dtype_name(dtype)));
}

StorageFormat choose_storage(StorageFormat current, const Shape& shape, std::optional<DType> requested,
                             Sensitivity sensitivity) {
  if (!requested) return current;
  check_storage_dtype(*requested);
  if (quantizes(requested)) return choose_storage_by_name("", current, shape, requested, sensitivity);
  if (current.codec != nullptr) current = {value_dtype(current)};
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

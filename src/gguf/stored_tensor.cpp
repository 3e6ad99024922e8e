#include "gguf/stored_tensor.h"

#include <cstring>

#include "headrace/internal/codec.h"
#include "stream/computed_extent.h"

namespace headrace::gguf {

StoredTensor StoredTensor::entries(std::int64_t first, std::int64_t count) const {
  StoredTensor part = *this;
  part.shape.front() = first;
  part.extent.offset += stored_bytes(format, part.shape);
  part.shape.front() = count;
  part.extent.bytes = stored_bytes(format, part.shape);
  return part;
}

StoredTensor StoredTensor::entry(std::int64_t index) const {
  StoredTensor part = entries(index, 1);
  part.shape.erase(part.shape.begin());
  return part;
}

StoredRows StoredTensor::as_rows(std::int64_t columns) const {
  return {format, columns == 0 ? 0 : element_count(shape) / columns, {extent}};
}

std::vector<float> StoredTensor::values() const {
  std::vector<std::byte> bytes(extent.bytes);
  extent.source->read_at_least(extent.offset, bytes, bytes.size(), Transfer::kBuffered);
  std::vector<float> result(element_count(shape));
  const EncodedRows row = encoded_rows(bytes.data(), format, 1, std::ssize(result));
  row.codec->convert(row, result.data(), {DType::kF32}, 1, Overflow::kAsPyTorch);
  return result;
}

StoredTensor computed_tensor(Shape shape, std::int64_t runs, std::function<std::vector<float>(std::int64_t)> compute) {
  const std::uint64_t bytes = stored_bytes({DType::kF32}, shape);
  const auto write = [compute = std::move(compute)](std::int64_t run, std::int64_t, std::span<std::byte> destination) {
    std::memcpy(destination.data(), compute(run).data(), destination.size());
  };
  return {
      std::move(shape), {DType::kF32}, computed_extent({.units = runs, .unit_bytes = bytes / runs, .write = write})};
}

}  // namespace headrace::gguf

// Where weights rest, as extents and as records, and weights that are read once from there.
#include "headrace/internal/records.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "headrace/internal/encoding.h"

namespace headrace {
namespace {

StorageFormat in_whole_bytes(StorageFormat format) {
  return format.dtype == DType::kF4 ? StorageFormat{DType::kU8} : format;
}

WeightLayout standalone_layout(const Shape& shape, StorageFormat format) {
  format = in_whole_bytes(format);
  return {"", shape, format, WeightUse::kLookup, value_dtype(format)};
}

// It has room for two of the smallest panels that the format allows, in any dtype.
WeightStore standalone_store(const WeightLayout& layout) {
  const Encoding& encoding = encoding_of(layout.format);
  const std::int64_t columns = row_length(layout.format, layout.shape);
  return WeightStore({8 * kMiB + 16 * (encoding.row_step() * columns + encoding.shared_bytes(columns))});
}

}  // namespace

std::vector<StoredRows> record_of(const Shape& shape, StorageFormat format, const std::vector<Extent>& extents) {
  format = in_whole_bytes(format);
  const std::uint64_t row_bytes = std::max<std::uint64_t>(stored_row_bytes(format, row_length(format, shape)), 1);
  std::vector<StoredRows> parts;
  parts.reserve(extents.size());
  for (const Extent& extent : extents) {
    parts.push_back({format, static_cast<std::int64_t>(extent.bytes / row_bytes), {extent}});
  }
  return parts;
}

std::optional<std::vector<Extent>> extents_of(std::span<const StoredRows> parts, StorageFormat format) {
  std::vector<Extent> extents;
  for (const StoredRows& part : parts) {
    if (part.format != in_whole_bytes(format) || !encoding_of(part.format).is_row_by_row()) return std::nullopt;
    extents.push_back(part.planes.front());
  }
  return extents;
}

Weight standalone_record(const Shape& shape, StorageFormat format, std::vector<StoredRows> parts) {
  const WeightLayout layout = standalone_layout(shape, format);
  WeightStore store = standalone_store(layout);
  return add_record(store, layout, std::move(parts));
}

Weight standalone_weight(const Shape& shape, StorageFormat format, const std::vector<Extent>& extents) {
  const WeightLayout layout = standalone_layout(shape, format);
  return standalone_store(layout).add(layout, element_count(shape) > 0 ? extents : std::vector<Extent>());
}

Weight passing_weight(const Shape& shape, StorageFormat format, const std::vector<Extent>& extents) {
  return standalone_weight(shape, format, extents);
}

ByteWriter writer_of(Weight weight, StorageFormat format, Execution execution) {
  return [weight = std::move(weight), format, execution = std::move(execution)](std::uint64_t offset,
                                                                                std::span<std::byte> destination) {
    return weight.read_as(format, offset, destination, execution);
  };
}

}  // namespace headrace

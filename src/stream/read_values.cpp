// Copying ranges of values out of a weight.
#include "stream/read_values.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "headrace/error.h"
#include "headrace/internal/quantizing.h"
#include "headrace/text.h"

namespace headrace {

using detail::Rows;
using detail::WeightState;

void detail::check_values(const WeightState& weight, std::int64_t first, std::int64_t count, DType dtype) {
  const std::int64_t total = weight.rows * weight.columns;
  if (first < 0 || count < 0 || first > total || count > total - first) {
    throw RangeError(fmt::format("{} has {} values, so {} from number {} on cannot be read. Check the range.",
                                 in_quotes(weight.layout.name), total, count, first));
  }
  if (!can_cast(weight.layout.format.dtype, dtype)) {
    throw ArgumentError(fmt::format("{} is stored as {}, which cannot be read as {}. Ask for its own type.",
                                    in_quotes(weight.layout.name), dtype_name(weight.layout.format.dtype),
                                    dtype_name(dtype)));
  }
}

std::uint64_t detail::copy_values(const Rows& rows, std::int64_t first, std::int64_t count, void* destination,
                                  DType dtype, Overflow overflow) {
  const EncodedRows& stored = rows.parts.front();
  const std::int64_t columns = stored.columns;
  const std::int64_t start = rows.first_row * columns;
  const std::int64_t end = std::min(first + count, start + stored.rows * columns);
  std::uint64_t clamped = 0;
  // A part of a row, then whole rows, then a part of a row.
  for (std::int64_t at = std::max(first, start); at < end;) {
    const std::int64_t column = at % columns;
    const bool whole = column == 0 && end - at >= columns;
    const EncodedRows piece = stored.with_rows((at - start) / columns, whole ? (end - at) / columns : 1)
                                  .with_columns(column, std::min(columns - column, end - at));
    std::byte* const target = static_cast<std::byte*>(destination) + (at - first) * element_bytes(dtype);
    clamped += piece.codec->convert(piece, target, {dtype}, rows.threads, overflow);
    at += piece.rows * piece.columns;
  }
  return clamped;
}

std::uint64_t detail::read_values(WeightState& weight, std::int64_t first, std::int64_t count, void* destination,
                                  DType dtype, const Execution& execution, WalkOptions options, Overflow overflow) {
  if (count == 0) return 0;
  std::atomic<std::uint64_t> clamped = 0;
  options.in_chunks = true;
  walk(weight, first / weight.columns, (first + count - 1) / weight.columns + 1, options, execution,
       [&](const Rows& rows) { clamped += copy_values(rows, first, count, destination, dtype, overflow); });
  return clamped;
}

const WeightLayout& Weight::layout() const { return state_->layout; }

void Weight::prefetch(std::int64_t first, std::int64_t end) const {
  WeightState& weight = *state_;
  detail::check_values(weight, first, end - first, weight.layout.format.dtype);
  if (first == end) return;
  const detail::Lock lock = weight.store->budget().monitor.lock();
  weight.store->prefetcher.choose({&weight, first / weight.columns, (end - 1) / weight.columns + 1});
}

void Weight::read(std::int64_t first, std::int64_t count, void* destination, DType dtype,
                  const Execution& execution) const {
  detail::check_values(*state_, first, count, dtype);
  detail::read_values(*state_, first, count, destination, dtype, execution);
}

std::uint64_t Weight::read_as(StorageFormat format, std::uint64_t offset, std::span<std::byte> destination,
                              const Execution& execution) const {
  WeightState& weight = *state_;
  const std::string& name = weight.layout.name;
  const std::int64_t values_per_unit = unit_values(format, weight.layout.shape);
  const bool has_other_rows = !is_plain(format) && values_per_unit != weight.columns;
  const bool takes_other_rows = format.scaled || fits_in_blocks(format, weight.layout.shape);
  if ((has_other_rows && !takes_other_rows) || !encoding_of(format).is_row_by_row()) {
    throw ArgumentError(fmt::format("{} cannot be written as {}, whose rows are not its own. Choose a plain dtype.",
                                    in_quotes(name), encoding_of(format).name));
  }
  const std::uint64_t unit = stored_row_bytes(format, values_per_unit);
  if (offset % unit != 0 || destination.size() % unit != 0) {
    throw ArgumentError(fmt::format("{} is read in steps of {} bytes. Align the range.", in_quotes(name), unit));
  }
  const auto first = static_cast<std::int64_t>(offset / unit);
  const auto count = static_cast<std::int64_t>(destination.size() / unit);
  detail::check_values(weight, first * values_per_unit, count * values_per_unit, format.dtype);
  if (is_plain(format)) {
    return detail::read_values(weight, first, count, destination.data(), format.dtype, execution, {}, Overflow::kClamp);
  }
  std::atomic<std::uint64_t> clamped = 0;
  if (has_other_rows) {  // Only one of the two formats joins short rows.
    std::vector<float> row(values_per_unit);
    for (std::int64_t i = 0; i < count; ++i) {
      detail::read_values(weight, (first + i) * values_per_unit, values_per_unit, row.data(), DType::kF32, execution);
      clamped += codec_of(format).encode(row, &destination[i * unit], Overflow::kClamp);
    }
    return clamped;
  }
  detail::walk(weight, first, first + count, {.in_chunks = true}, execution, [&](const Rows& rows) {
    const EncodedRows& stored = rows.parts.front();
    clamped += stored.codec->convert(stored, &destination[(rows.first_row - first) * unit], format, rows.threads,
                                     Overflow::kClamp);
  });
  return clamped;
}

}  // namespace headrace

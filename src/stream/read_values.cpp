// Copying values out of a weight: ranges, whole rows, and a table's entries.
#include "stream/read_values.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>

#include "base/on_exit.h"
#include "base/parallel.h"
#include "headrace/error.h"
#include "headrace/text.h"
#include "kernels/stored_matrix.h"
#include "stream/pool.h"

namespace headrace {
namespace {

using Clock = detail::Interrupts::Clock;
using detail::Rows;
using detail::WeightState;

// Reading past this many unwanted bytes costs less than another request.
constexpr std::uint64_t kLargestGapBytes = 16 * kKiB;
constexpr std::chrono::microseconds kSlowLookUp{60};
constexpr std::size_t kMostHelpers = 31;

void gather_single_rows(WeightState& weight, std::span<const std::int64_t> indices, std::byte* destination, DType dtype,
                        const Execution& execution) {
  std::vector<std::size_t> order(indices.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) { return indices[a] < indices[b]; });
  std::vector<std::size_t> starts;  // In `order`, of the runs that are read together.
  for (std::size_t i = 0; i < order.size(); ++i) {
    const std::int64_t row = indices[order[i]];
    const std::int64_t before = i == 0 ? -1 : indices[order[i - 1]];
    const bool joins = i > 0 && weight.panel_of(row) == weight.panel_of(before) &&
                       (row == before || (row - before - 1) * weight.row_bytes <= kLargestGapBytes);
    if (!joins) starts.push_back(i);
  }
  const std::size_t runs = starts.size();
  starts.push_back(order.size());

  const std::int64_t entry_bytes = weight.columns * element_bytes(dtype);
  std::atomic<std::size_t> next = 0;
  const auto take_next = [&](detail::Interrupts& interrupts) {
    const std::size_t run = next++;
    if (run >= runs) return false;
    const std::int64_t first_row = indices[order[starts[run]]];
    const std::int64_t end_row = indices[order[starts[run + 1] - 1]] + 1;
    weight.pool->look_up(weight.panels[weight.panel_of(first_row)], first_row, end_row, interrupts,
                         [&](const Rows& rows) {
                           for (std::size_t i = starts[run]; i < starts[run + 1]; ++i) {
                             const std::int64_t row = indices[order[i]] - first_row;
                             gather_rows(rows.matrix, {&row, 1}, destination + order[i] * entry_bytes, dtype, 1);
                           }
                         });
    return true;
  };
  const auto help = [&] {
    leave_signals_to_other_threads();
    const std::function<void()> never;
    for (detail::Interrupts none(never); take_next(none);) {
    }
  };
  std::vector<std::future<void>> helpers;
  const OnExit stop([&] { next = runs; });
  detail::Interrupts interrupts(execution.check_interrupt);
  for (auto start = Clock::now(); take_next(interrupts); start = Clock::now()) {
    // Each wait for the disk calls for another reader, since small reads cost their latency and not their size.
    const bool is_slow = Clock::now() - start > kSlowLookUp && !detail::Pool::is_in_scope();
    if (is_slow && helpers.size() < kMostHelpers && next + 2 * helpers.size() + 4 < runs) {
      for (std::size_t more = helpers.size() + 1; more > 0; --more)
        helpers.push_back(std::async(std::launch::async, help));
    }
    interrupts.poll();
  }
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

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

std::uint64_t detail::read_values(WeightState& weight, std::int64_t first, std::int64_t count, void* destination,
                                  DType dtype, const Execution& execution, Block staging, Overflow overflow) {
  if (count == 0) return 0;
  std::atomic<std::uint64_t> clamped = 0;
  const std::int64_t columns = weight.columns;
  const auto visit = [&](const Rows& rows) {
    const std::int64_t start = rows.first_row * columns;
    const std::int64_t end = std::min(first + count, start + rows.matrix.rows * columns);
    // A part of a row, then whole rows, then a part of a row.
    for (std::int64_t at = std::max(first, start); at < end;) {
      const std::int64_t column = at % columns;
      const bool whole = column == 0 && end - at >= columns;
      const StoredMatrix piece = block_of(rows.matrix, (at - start) / columns, whole ? (end - at) / columns : 1, column,
                                          std::min(columns - column, end - at));
      clamped += convert_rows(piece, static_cast<std::byte*>(destination) + (at - first) * element_bytes(dtype),
                              {dtype}, rows.threads, overflow);
      at += piece.rows * piece.columns;
    }
  };
  weight.pool->walk(weight, first / columns, (first + count - 1) / columns + 1, {true, false, staging}, execution,
                    visit);
  return clamped;
}

const WeightLayout& Weight::layout() const { return state_->layout; }

void Weight::prefetch(std::int64_t first, std::int64_t end) const {
  detail::check_values(*state_, first, end - first, state_->layout.format.dtype);
  if (first < end) state_->pool->announce(*state_, first / state_->columns, (end - 1) / state_->columns + 1);
}

void Weight::read(std::int64_t first, std::int64_t count, void* destination, DType dtype,
                  const Execution& execution) const {
  detail::check_values(*state_, first, count, dtype);
  detail::read_values(*state_, first, count, destination, dtype, execution);
}

std::uint64_t Weight::read_as(StorageFormat format, std::uint64_t offset, std::span<std::byte> destination,
                              const Execution& execution) const {
  WeightState& weight = *state_;
  const std::int64_t unit_values = format.scaled ? weight.columns : 1;
  const std::uint64_t unit = stored_row_bytes(format, unit_values);
  if (offset % unit != 0 || destination.size() % unit != 0) {
    throw ArgumentError(
        fmt::format("{} is read in steps of {} bytes. Align the range.", in_quotes(weight.layout.name), unit));
  }
  const auto first = static_cast<std::int64_t>(offset / unit);
  const auto count = static_cast<std::int64_t>(destination.size() / unit);
  detail::check_values(weight, first * unit_values, count * unit_values, format.dtype);
  if (!format.scaled) {
    return detail::read_values(weight, first, count, destination.data(), format.dtype, execution, {}, Overflow::kClamp);
  }
  std::atomic<std::uint64_t> clamped = 0;
  weight.pool->walk(weight, first, first + count, {.in_chunks = true}, execution, [&](const Rows& part) {
    clamped += convert_rows(part.matrix, &destination[(part.first_row - first) * unit], format, part.threads,
                            Overflow::kClamp);
  });
  return clamped;
}

void Weight::gather(std::span<const std::int64_t> indices, void* destination, DType dtype,
                    const Execution& execution) const {
  WeightState& weight = *state_;
  const std::int64_t entries = weight.layout.shape.empty() ? 0 : weight.layout.shape.front();
  for (const std::int64_t index : indices) {
    if (index >= 0 && index < entries) continue;
    throw RangeError(fmt::format("Index {} is out of range for {}, which has {} rows. Use indices from 0 to {}.", index,
                                 in_quotes(weight.layout.name), entries, entries - 1));
  }
  detail::check_values(weight, 0, 0, dtype);
  if (weight.rows == 0) return;
  auto* target = static_cast<std::byte*>(destination);
  if (weight.rows == entries) return gather_single_rows(weight, indices, target, dtype, execution);
  const std::int64_t entry_values = weight.rows / entries * weight.columns;
  for (const std::int64_t index : indices) {
    detail::read_values(weight, index * entry_values, entry_values, target, dtype, execution);
    target += entry_values * element_bytes(dtype);
  }
}

}  // namespace headrace

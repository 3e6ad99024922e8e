// Looking up a table's entries, without reading the others.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <numeric>

#include "base/on_exit.h"
#include "base/parallel.h"
#include "headrace/error.h"
#include "headrace/text.h"
#include "io/timeline_span.h"
#include "stream/read_values.h"

namespace headrace {
namespace {

using Clock = detail::Interrupts::Clock;
using detail::WeightState;

// Reading past this many unwanted bytes costs less than another request.
constexpr std::uint64_t kLargestGapBetweenRows = 16 * kKiB;
constexpr std::chrono::microseconds kSlowLookUp{60};
constexpr std::size_t kMostHelpers = 31;

// Passes rows [first_row, end_row) of one panel to `visit`. Unlike a step of a walk, it reads no others, and does not
// use up a panel that was read ahead.
template <typename Visit>
void look_up(WeightState& weight, std::int64_t first_row, std::int64_t end_row, detail::Interrupts& interrupts,
             const Visit& visit) {
  detail::Panel& panel = weight.panel_of(first_row);
  detail::PanelOwner& owner = panel.owner;
  detail::BudgetState& budget = weight.store->budget();
  detail::Lock lock = budget.monitor.lock();
  budget.monitor.wait_for_turn(lock, interrupts);
  if (panel.is_ready) {
    const detail::Monitor::Task step(budget.monitor, lock, detail::Role::kStep, [&](bool) { --panel.pins; });
    ++panel.pins;
    lock.unlock();
    return visit(panel.contents_of(first_row, end_row));
  }
  const detail::RowSource source = panel.home_of(first_row, end_row);
  const std::uint64_t bytes = source.stored_bytes();
  Block block = budget.cache.take_room(lock, interrupts, panel, slot_bytes(source.memory_bytes()));
  const detail::Monitor::Task step(budget.monitor, lock, detail::Role::kStep,
                                   [&](bool) { budget.memory.give_back(owner.account, block); });
  const bool is_cached = owner.page_cache.may_use_cache() && source.is_cached();
  const Transfer transfer = is_cached ? Transfer::kBuffered : owner.page_cache.choose(bytes, false);
  lock.unlock();
  const auto start = Clock::now();
  const EncodedRows rows = [&] {
    const TimelineSpan span("read", panel.name, bytes);
    return source.read(block, transfer);
  }();
  const double stall_seconds = detail::seconds_since(start);
  visit(rows);
  lock.lock();
  owner.counters.bytes_read += bytes;
  owner.counters.stall_seconds += stall_seconds;
}

void gather_single_rows(WeightState& weight, std::span<const std::int64_t> indices, std::byte* destination, DType dtype,
                        const Execution& execution) {
  std::vector<std::size_t> order(indices.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) { return indices[a] < indices[b]; });
  std::vector<std::size_t> starts;  // In `order`, of the runs that are read together.
  for (std::size_t i = 0; i < order.size(); ++i) {
    const std::int64_t row = indices[order[i]];
    const std::int64_t before = i == 0 ? -1 : indices[order[i - 1]];
    const bool joins = i > 0 && weight.index_of(row) == weight.index_of(before) &&
                       (row == before || (row - before - 1) * weight.row_bytes <= kLargestGapBetweenRows);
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
    look_up(weight, first_row, end_row, interrupts, [&](const EncodedRows& rows) {
      for (std::size_t i = starts[run]; i < starts[run + 1]; ++i) {
        rows.codec->convert(rows.with_rows(indices[order[i]] - first_row, 1), destination + order[i] * entry_bytes,
                            {dtype}, 1, Overflow::kAsPyTorch);
      }
    });
    return true;
  };
  const auto help = [&] {
    leave_signals_to_other_threads();
    for (detail::Interrupts none; take_next(none);) {
    }
  };
  std::vector<std::future<void>> helpers;
  const OnExit stop([&] { next = runs; });
  detail::Interrupts interrupts(execution.check_interrupt);
  for (auto start = Clock::now(); take_next(interrupts); start = Clock::now()) {
    // Each wait for the disk calls for another reader, since small reads cost their latency and not their size.
    const bool is_slow = Clock::now() - start > kSlowLookUp && !detail::Monitor::is_in_scope();
    if (is_slow && helpers.size() < kMostHelpers && next + 2 * helpers.size() + 4 < runs) {
      for (std::size_t more = helpers.size() + 1; more > 0; --more)
        helpers.push_back(std::async(std::launch::async, help));
    }
    interrupts.poll();
  }
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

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
  const std::int64_t entry_values = weight.rows * weight.columns / entries;
  for (const std::int64_t index : indices) {
    detail::read_values(weight, index * entry_values, entry_values, target, dtype, execution);
    target += entry_values * element_bytes(dtype);
  }
}

}  // namespace headrace

// Looking up a table's entries, without reading the others.
#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <future>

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
// Threads that took the budget's mutex for each run in memory would spend their time waiting for it.
constexpr std::size_t kRunsInBatch = 32;

// A row of the table, and which entry of the result it is.
using Wanted = std::pair<std::int64_t, std::size_t>;

// Rows of one panel that are read together.
struct Run {
  detail::Panel* panel;
  std::span<const Wanted> wanted;

  std::int64_t first_row() const { return wanted.front().first; }
  std::int64_t end_row() const { return wanted.back().first + 1; }
};

std::vector<Run> runs_of(const WeightState& weight, std::span<const Wanted> sorted) {
  std::vector<Run> runs;
  for (const Wanted& each : sorted) {
    const bool is_in_panel = !runs.empty() && each.first < runs.back().panel->end_row();
    if (is_in_panel && minus_or_zero(each.first, runs.back().end_row()) * weight.row_bytes <= kLargestGapBetweenRows) {
      runs.back().wanted = {runs.back().wanted.data(), &each + 1};
    } else {
      runs.push_back({&weight.panel_of(each.first), {&each, 1}});
    }
  }
  return runs;
}

// Passes runs of one panel to `visit`, with their rows. Unlike a step of a walk, it reads no others, and does not use
// up a panel that was read ahead. Returns whether any had to come from the disk.
template <typename Visit>
bool look_up(detail::BudgetState& budget, std::span<const Run> runs, detail::Interrupts& interrupts,
             const Visit& visit) {
  detail::Panel& panel = *runs.front().panel;
  detail::PanelOwner& owner = panel.owner;
  detail::Lock lock = budget.monitor.lock();
  budget.monitor.wait_for_turn(lock, interrupts);
  if (panel.is_ready) {
    const detail::Monitor::Task step(budget.monitor, lock, detail::Role::kStep, [&](bool) { --panel.pins; });
    ++panel.pins;
    lock.unlock();
    for (const Run& run : runs) visit(run, panel.contents_of(run.first_row(), run.end_row()));
    return false;
  }
  const auto source_of = [&](const Run& run) { return panel.home_of(run.first_row(), run.end_row()); };
  const Run& longest =
      *std::ranges::max_element(runs, {}, [&](const Run& run) { return source_of(run).memory_bytes(); });
  Block block = budget.cache.take_room(lock, interrupts, panel, slot_bytes(source_of(longest).memory_bytes()));
  const detail::Monitor::Task step(budget.monitor, lock, detail::Role::kStep,
                                   [&](bool) { budget.memory.give_back(owner.account, block); });
  const bool may_use_cache = owner.page_cache.may_use_cache();
  lock.unlock();
  bool has_read_the_disk = false;
  std::uint64_t bytes_read = 0;
  double stall_seconds = 0;
  for (const Run& run : runs) {
    const detail::RowSource source = source_of(run);
    Transfer transfer = Transfer::kBuffered;
    if (!may_use_cache || !source.is_cached()) {
      has_read_the_disk = true;
      const detail::Lock choosing = budget.monitor.lock();
      transfer = owner.page_cache.choose(source.stored_bytes(), false);
    }
    const auto start = Clock::now();
    const EncodedRows rows = [&] {
      const TimelineSpan span("read", panel.name, source.stored_bytes());
      return source.read(block, transfer);
    }();
    stall_seconds += detail::seconds_since(start);
    bytes_read += source.stored_bytes();
    visit(run, rows);
  }
  lock.lock();
  owner.counters.bytes_read += bytes_read;
  owner.counters.stall_seconds += stall_seconds;
  return has_read_the_disk;
}

void gather_single_rows(WeightState& weight, std::span<const std::int64_t> indices, std::byte* destination, DType dtype,
                        const Execution& execution) {
  std::vector<Wanted> sorted(indices.size());
  for (std::size_t i = 0; i < indices.size(); ++i) sorted[i] = {indices[i], i};
  std::ranges::sort(sorted, {}, &Wanted::first);
  const std::vector<Run> runs = runs_of(weight, sorted);

  const std::int64_t entry_bytes = weight.columns * element_bytes(dtype);
  const auto copy_out = [&](const Run& run, const EncodedRows& rows) {
    for (const auto& [row, entry] : run.wanted) {
      rows.codec->convert(rows.with_rows(row - run.first_row(), 1), destination + entry * entry_bytes, {dtype}, 1,
                          Overflow::kAsPyTorch);
    }
  };
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> has_read_the_disk = false;
  const auto take_next = [&](detail::Interrupts& interrupts) {
    // Reads from the disk go one to a thread, and the first few show whether there are any.
    const std::size_t count = has_read_the_disk || next < kRunsInBatch ? 1 : kRunsInBatch;
    const std::size_t first = next.fetch_add(count);
    if (first >= runs.size()) return false;
    const auto end = runs.begin() + static_cast<std::ptrdiff_t>(std::min(first + count, runs.size()));
    for (auto run = runs.begin() + static_cast<std::ptrdiff_t>(first); run != end;) {
      const auto other = std::find_if(run, end, [&](const Run& each) { return each.panel != run->panel; });
      if (look_up(weight.store->budget(), {run, other}, interrupts, copy_out)) has_read_the_disk = true;
      run = other;
    }
    return true;
  };
  const auto take_the_rest = [&] {
    for (detail::Interrupts none; take_next(none);) {
    }
  };
  const auto help = [&] {
    leave_signals_to_other_threads();
    take_the_rest();
  };
  const auto lead = [&] {
    std::vector<std::future<void>> helpers;
    const OnExit stop([&] { next = runs.size(); });
    detail::Interrupts interrupts(execution.check_interrupt);
    for (auto start = Clock::now(); take_next(interrupts); start = Clock::now()) {
      // Each wait for the disk calls for another reader, since small reads cost their latency and not their size.
      const bool is_slow = has_read_the_disk && Clock::now() - start > kSlowLookUp && !detail::Monitor::is_in_scope();
      if (is_slow && helpers.size() < kMostHelpers && next + 2 * helpers.size() + 4 < runs.size()) {
        for (std::size_t more = helpers.size() + 1; more > 0; --more)
          helpers.push_back(std::async(std::launch::async, help));
      }
      interrupts.poll();
    }
    for (std::future<void>& helper : helpers) helper.get();
  };
  const std::uint64_t threads = detail::Monitor::is_in_scope() ? 1 : std::max(execution.threads, 1);
  run_in_parallel(static_cast<int>(std::min(threads, divide_up(runs.size(), 2 * kRunsInBatch))),
                  [&](int part) { part == 0 ? lead() : take_the_rest(); });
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

#include "stream/holds.h"

#include <algorithm>
#include <cstring>
#include <limits>

namespace headrace::detail {
namespace {

// Pins the panel and waits until it is ready. False if it may not wait and would have to.
bool pin_when_ready(BudgetState& budget, Lock& lock, Interrupts& interrupts, Panel& panel, bool may_wait) {
  if (!panel.has_place()) {
    Block slot = budget.cache.take_slot(panel);
    if (slot.empty() && !may_wait) return false;
    if (slot.empty()) slot = budget.cache.take_room(lock, interrupts, panel, slot_bytes(panel.bytes));
    panel.has_place() ? budget.memory.give_back(panel.owner.account, slot) : budget.cache.start_read(panel, slot);
  }
  if (!panel.is_ready && !may_wait) return false;
  ++panel.pins;
  try {
    budget.cache.await(lock, interrupts, panel);
  } catch (...) {
    --panel.pins;
    throw;
  }
  return true;
}

void unpin(BudgetState& budget, Panel& panel) {
  --panel.pins;
  if (!panel.bytes_before) budget.cache.drop_if_unused(panel);
  budget.monitor.notify();
}

// Copies the rows into `target`, which has room for them in `format`, and describes them there.
EncodedRows copy_rows(EncodedRows rows, StorageFormat format, std::byte* target, int threads) {
  if (encoding_of(format).is_row_by_row()) {
    rows.codec->convert(rows, target, format, threads, Overflow::kAsPyTorch);
    return encoded_rows(target, format, rows.rows, rows.columns);
  }
  for (std::size_t number = 0; const Plane& plane : rows.codec->encoding().planes) {
    const std::uint64_t bytes = plane.bytes_of(rows.first_row, rows.rows, rows.columns).bytes;
    std::memcpy(target, rows.planes[number], bytes);
    rows.planes[number++] = std::exchange(target, target + bytes);
  }
  return rows;
}

}  // namespace

std::optional<Hold> hold_rows(WeightState& weight, StorageFormat format, std::int64_t first_row, std::int64_t end_row,
                              bool may_wait, const Execution& execution) {
  Panel& panel = weight.panel_of(first_row);
  Account& account = panel.owner.account;
  BudgetState& budget = weight.store->budget();
  // Borrowed memory is not pinned for the device's copies.
  const bool needs_copy = panel.is_borrowed || panel.format != format;
  const std::uint64_t row_bytes = stored_row_bytes(format, weight.columns);
  end_row = std::min(end_row, panel.end_row());
  if (needs_copy) end_row = std::min(end_row, first_row + budget.memory.split().panel_rows(row_bytes));
  const std::uint64_t bytes = encoding_of(format).is_row_by_row() ? (end_row - first_row) * row_bytes
                                                                  : panel.home_of(first_row, end_row).stored_bytes();
  Interrupts interrupts(execution.check_interrupt);
  Lock lock = budget.monitor.lock();
  if (may_wait) budget.monitor.wait_for_turn(lock, interrupts);
  if (!may_wait && budget.monitor.has_task(Role::kSeeksRoom)) return std::nullopt;

  Block copy;
  const Monitor::Task task(budget.monitor, lock, Role::kIdle, [&](bool) { budget.memory.give_back(account, copy); });
  if (needs_copy) {
    copy = budget.memory.take_from_ring(account, bytes);
    if (copy.empty() && !may_wait) return std::nullopt;
    if (copy.empty()) copy = budget.cache.take_room(lock, interrupts, panel, bytes);
  }
  if (!pin_when_ready(budget, lock, interrupts, panel, may_wait)) return std::nullopt;
  if (first_row == panel.first_row && !panel.is_borrowed) budget.residents.note_use(panel);
  if (end_row == panel.end_row()) weight.store->prefetcher.stop_expecting(panel);
  EncodedRows rows = panel.contents_of(first_row, end_row);
  // A panel that several pieces share counts once.
  if (copy.empty()) {
    ++panel.holds;
    return Hold{rows, bytes, &panel, {}, panel.is_resident() || panel.pins > 1 ? 0 : panel.slot.size()};
  }
  {
    const Monitor::Task step(budget.monitor, lock, Role::kStep, [&](bool) { unpin(budget, panel); });
    lock.unlock();
    rows = copy_rows(rows, format, copy.data(), execution.threads);
  }
  const Block held = std::exchange(copy, {});
  return Hold{rows, bytes, nullptr, held, held.size()};
}

void release_hold(WeightState& weight, Hold& hold) {
  BudgetState& budget = weight.store->budget();
  const Lock lock = budget.monitor.lock();
  budget.memory.give_back(weight.store->owner.account, hold.copy);
  if (Panel* const panel = std::exchange(hold.pinned, nullptr)) {
    --panel->holds;
    unpin(budget, *panel);
  }
  budget.monitor.notify();
}

void expect_rows(StoreState& store, std::span<const RowRange> upcoming) {
  Lock lock = store.budget().monitor.lock();
  store.budget().keep_plan_current(store.owner);
  store.prefetcher.expect(lock, upcoming);
}

std::uint64_t bytes_to_expect(StoreState& store) {
  const Lock lock = store.budget().monitor.lock();
  store.budget().keep_plan_current(store.owner);
  const bool streams = store.owner.model.streamed_bytes() > 0;
  return streams ? std::numeric_limits<std::uint64_t>::max() : store.budget().memory.split().ring_bytes;
}

void set_on_device(WeightState& weight, std::int64_t first_row, std::int64_t end_row, bool is_there) {
  const Lock lock = weight.store->budget().monitor.lock();
  for (std::size_t i = weight.index_of(first_row); i <= weight.index_of(end_row - 1); ++i) {
    const Panel& panel = *weight.panels[i];
    const std::int64_t rows = std::min(end_row, panel.end_row()) - std::max(first_row, panel.first_row);
    count_on_device(weight, i, is_there ? rows : -rows);
  }
}

}  // namespace headrace::detail

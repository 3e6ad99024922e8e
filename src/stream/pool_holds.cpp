// The pool as the tier below a device, which knows the order and whose copies outlast the calls that start them.
#include <algorithm>
#include <cstring>

#include "base/on_exit.h"
#include "kernels/split.h"
#include "stream/pool.h"

namespace headrace::detail {

std::shared_ptr<Uplink> Pool::uplink(const std::function<std::shared_ptr<Uplink>()>& make) {
  const Lock lock(mutex_);
  std::shared_ptr<Uplink> link = uplink_.lock();
  if (!link) uplink_ = link = make();
  return link;
}

std::optional<Pool::Hold> Pool::hold(WeightState& weight, std::int64_t first_row, std::int64_t end_row, bool may_wait,
                                     const Execution& execution) {
  Panel& panel = weight.panels[weight.panel_of(first_row)];
  const std::int64_t rows =
      std::min({end_row - first_row, panel.first_row + panel.rows - first_row, split_.panel_rows(weight.row_bytes)});
  const std::uint64_t skipped = (first_row - panel.first_row) * weight.row_bytes;
  const std::uint64_t bytes = rows * weight.row_bytes;
  Interrupts interrupts(execution.check_interrupt);
  Lock lock(mutex_);
  if (may_wait) wait_for_turn(lock, interrupts);
  if (short_of_room_ > 0 && !may_wait) return std::nullopt;

  if (panel.borrowed) {  // Its own memory is not pinned.
    Block own = arena_.take_high(bytes, split_.ring_bytes);
    if (own.empty() && !may_wait) return std::nullopt;
    if (own.empty()) own = take_room(lock, interrupts, weight, bytes);
    lock.unlock();
    const auto count = static_cast<std::int64_t>(bytes);
    split_over_threads(count, kDirectAlignment, count / 8, execution.threads,
                       [&](std::int64_t begin, std::int64_t end) {
                         std::memcpy(own.data() + begin, panel.data + skipped + begin, end - begin);
                       });
    return Hold{own.first(bytes), nullptr, own, own.size()};
  }
  if (panel.state == Panel::State::kAbsent) {
    Block slot = take_slot(panel);
    if (slot.empty() && !may_wait) return std::nullopt;
    if (slot.empty()) slot = take_room(lock, interrupts, weight, slot_bytes(panel.bytes));
    panel.state == Panel::State::kAbsent ? start_read(panel, slot) : arena_.give_back(slot);
  }
  if (panel.state != Panel::State::kReady && !may_wait) return std::nullopt;
  ++panel.pins;
  try {
    await_read(lock, panel, interrupts);
  } catch (...) {
    --panel.pins;
    throw;
  }
  if (skipped == 0) {
    ++panel.uses;
    used_bytes_ += panel.bytes;
  }
  if (skipped + bytes == panel.bytes) std::erase(window_, &panel);
  // A panel that several pieces share counts once.
  return Hold{{panel.data + skipped, bytes}, &panel, {}, panel.resident || panel.pins > 1 ? 0 : panel.slot.size()};
}

void Pool::let_go(Hold& hold) {
  const Lock lock(mutex_);
  arena_.give_back(hold.own);
  if (Panel* const panel = std::exchange(hold.pinned, nullptr)) {
    const bool is_expected = std::find(window_.begin(), window_.end(), panel) != window_.end();
    if (--panel->pins == 0 && !panel->resident && panel->home.source && !is_expected && !is_claimed(*panel))
      drop(*panel);
  }
  changed_.notify_all();
}

void Pool::expect(std::span<const Expected> upcoming) {
  Lock lock(mutex_);
  keep_plan_current();
  window_.clear();
  std::uint64_t bytes = 0;
  for (const auto& [weight, first_row, end_row] : upcoming) {
    for (std::size_t i = weight->panel_of(first_row); i <= weight->panel_of(end_row - 1) && bytes < split_.ring_bytes;
         ++i) {
      Panel& panel = weight->panels[i];
      if (panel.is_settled() || (!window_.empty() && window_.back() == &panel)) continue;
      window_.push_back(&panel);
      bytes += panel.bytes;
    }
  }
  prune_ring(lock);
  prefetch();
}

void Pool::set_on_device(WeightState& weight, std::int64_t first_row, std::int64_t end_row, bool is_there) {
  const Lock lock(mutex_);
  for (std::size_t i = weight.panel_of(first_row); i <= weight.panel_of(end_row - 1); ++i) {
    Panel& panel = weight.panels[i];
    const std::int64_t rows = std::min(end_row, panel.first_row + panel.rows) - std::max(first_row, panel.first_row);
    panel.rows_on_device += is_there ? rows : -rows;
    ++changed_panels_;
  }
}

}  // namespace headrace::detail

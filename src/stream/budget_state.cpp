#include "stream/budget_state.h"

#include <algorithm>

#include "base/memory_limits.h"
#include "io/timeline_span.h"
#include "stream/fork_watch.h"

namespace headrace::detail {

BudgetState::BudgetState(std::uint64_t bytes, bool follows_the_machine)
    : memory(bytes),
      residents(memory.split(), true),
      cache(monitor, memory, residents, ForkWatch::instance().children()),
      follows_the_machine_(follows_the_machine) {
  follow_timeline_variable();
  ForkWatch::instance().add(*this);
}

BudgetState::~BudgetState() { ForkWatch::instance().remove(*this); }

void BudgetState::join(PanelOwner& owner) {
  const std::uint64_t free_bytes = follows_the_machine_ ? page_cache_room() : memory.bytes();
  const Lock lock = monitor.lock();
  if (!owners_.empty()) {
    taken_by_others_bytes_ = minus_or_zero(memory.bytes(), memory.arena().held_bytes() + free_bytes);
    set_aside(0);
  }
  owners_.push_back(&owner);
  residents.add(owner.model);
}

void BudgetState::leave(PanelOwner& owner) {
  const Lock lock = monitor.lock();
  add_counters(counters_of_the_gone_, owner.counters);
  std::erase(owners_, &owner);
  residents.remove(owner.model);
  cache.remove(owner);
  if (uplink.expired()) memory.release_free_pages();
}

StoreStats BudgetState::stats() const {
  const Lock lock = monitor.lock();
  StoreStats stats = counters_of_the_gone_;
  for (const PanelOwner* owner : owners_) add_counters(stats, owner->counters);
  stats.budget_bytes = memory.bytes();
  stats.held_bytes = memory.arena().held_bytes();
  stats.peak_bytes = memory.arena().peak_bytes();
  return stats;
}

void BudgetState::keep_plan_current(const PanelOwner& in_use) {
  if (residents.is_stale(in_use.model)) replan();
}

void BudgetState::replan() {
  for (ResidentSet::Item* panel : residents.replan()) cache.follow_plan(static_cast<Panel&>(*panel));
  std::optional<std::uint64_t> room_bytes;
  for (PanelOwner* owner : owners_) {
    const std::uint64_t streamed_bytes = owner->model.streamed_bytes();
    if (!owner->page_cache.needs_news_of(streamed_bytes)) continue;
    if (!room_bytes) room_bytes = page_cache_room();
    const std::uint64_t still_to_take = memory.arena().size_bytes() - memory.arena().peak_bytes();
    owner->page_cache.set_traffic(streamed_bytes, streamed_bytes + still_to_take <= *room_bytes);
  }
}

void BudgetState::set_aside(std::int64_t bytes) {
  reserved_bytes_ += bytes;
  residents.set_unavailable_bytes(reserved_bytes_ + taken_by_others_bytes_);
}

bool BudgetState::has_spill_files() const {
  return std::ranges::any_of(owners_, [](const PanelOwner* owner) { return owner->spill_file != nullptr; });
}

void BudgetState::recover_in_child() {
  monitor.recover_in_child();
  cache.recover_in_child();
}

void add_counters(StoreStats& sums, const StoreStats& more) {
  sums.bytes_read += more.bytes_read;
  sums.bytes_written += more.bytes_written;
  sums.stall_seconds += more.stall_seconds;
  sums.prefetch_hits += more.prefetch_hits;
  sums.prefetch_misses += more.prefetch_misses;
}

}  // namespace headrace::detail

// Finding room in the arena: leases, eviction and spilling.
#include <fmt/format.h>

#include <algorithm>

#include "base/on_exit.h"
#include "headrace/error.h"
#include "headrace/text.h"
#include "io/timeline_span.h"
#include "stream/pool.h"
#include "stream/spill_file.h"

namespace headrace::detail {
namespace {

// In any pool: waiting in one while holding memory in another could deadlock too.
thread_local int scopes_on_this_thread = 0;

}  // namespace

Pool::Scope::Scope(Pool& pool) : pool_(pool) {
  pool_.scopes_.insert(std::this_thread::get_id());
  ++scopes_on_this_thread;
}

Pool::Scope::~Scope() {
  --scopes_on_this_thread;
  const Lock lock(pool_.mutex_);
  pool_.scopes_.erase(pool_.scopes_.find(std::this_thread::get_id()));
  pool_.changed_.notify_all();
}

bool Pool::is_in_scope() { return scopes_on_this_thread > 0; }

void Pool::wait(Lock& lock, Interrupts& interrupts) {
  changed_.wait_for(lock, Interrupts::kInterval);
  if (!interrupts.is_due()) return;
  lock.unlock();
  const OnExit relock([&] { lock.lock(); });
  interrupts.poll();
}

void Pool::wait_for_turn(Lock& lock, Interrupts& interrupts) {
  while (short_of_room_ > 0 && scopes_on_this_thread == 0) wait(lock, interrupts);
}

Block Pool::take_slot(const Panel& panel) {
  const std::uint64_t bytes = slot_bytes(panel.bytes);
  return panel.resident ? arena_.take_low(bytes) : arena_.take_high(bytes, split_.ring_bytes);
}

bool Pool::make_room(Lock& lock, Interrupts& interrupts, const std::function<bool()>& attempt) {
  if (attempt()) return true;
  ++short_of_room_;
  const OnExit leave([&] {
    --short_of_room_;
    changed_.notify_all();
  });
  do {
    const bool busy = steps_ > 0 || !reading_.empty();
    Panel* victim = choose_victim(false);
    if (victim == nullptr && !busy) victim = choose_victim(true);
    if (victim != nullptr) {
      evict(lock, *victim);
    } else if (busy || (scopes_on_this_thread == 0 && !scopes_.empty())) {
      wait(lock, interrupts);
    } else {
      return false;
    }
  } while (!attempt());
  return true;
}

Block Pool::take_room(Lock& lock, Interrupts& interrupts, const WeightState& weight, std::uint64_t bytes) {
  Block block;
  const auto attempt = [&] { return !(block = arena_.take_low(bytes)).empty(); };
  if (bytes > arena_.size_bytes() || !make_room(lock, interrupts, attempt)) {
    refuse(weight, budget_needed(0, weight.row_bytes));
  }
  return block;
}

void Pool::refuse(const WeightState& weight, std::uint64_t needed_bytes) const {
  if (needed_bytes > budget_bytes_) throw_budget_error(budget_bytes_, weight.layout.name, needed_bytes);
  throw BudgetError(fmt::format(
      "There is no room for {}: leases that are still alive hold {} of the budget of {}. Release them, or use a budget "
      "of {}.",
      in_quotes(weight.layout.name), format_size(arena_.held_bytes()), format_size(budget_bytes_),
      format_size_rounded_up(budget_bytes_ + needed_bytes)));
}

// From the ring, the panel that is needed last. Of the residents the highest, so that the gap grows in one piece.
Panel* Pool::choose_victim(bool resident) const {
  const auto movable = [](const Panel* panel) {
    return !panel->slot.empty() && panel->pins == 0 && !panel->spilling && panel->state != Panel::State::kReading;
  };
  if (!resident) {
    const auto last = std::find_if(ring_.rbegin(), ring_.rend(), movable);
    return last == ring_.rend() ? nullptr : *last;
  }
  Panel* highest = nullptr;
  for (const auto& [place, weight] : weights_) {
    for (Panel& panel : weight->panels) {
      if (movable(&panel) && (highest == nullptr || panel.slot.data() > highest->slot.data())) highest = &panel;
    }
  }
  return highest;
}

// May release the lock for a while, and then leaves a panel that was taken into use meanwhile.
void Pool::evict(Lock& lock, Panel& panel) {
  if (!panel.home.source) spill(lock, panel);
  if (panel.pins == 0) drop(panel);
}

void Pool::spill(Lock& lock, Panel& panel) {
  if (!spill_) {
    FileSystem& file_system = options_.file_system ? *options_.file_system : local_file_system();
    spill_ = std::make_shared<SpillFile>(file_system.create_unnamed(options_.offload_dir));
  }
  const std::shared_ptr<SpillFile> file = spill_;
  const Extent home = file->take(panel.bytes);
  const Transfer transfer = panel.bytes > kLargestBouncedRead ? cache_.choose(panel.bytes, true) : Transfer::kBuffered;
  const std::uint64_t bytes = transfer == Transfer::kDirect ? round_up(panel.bytes, kDirectAlignment) : panel.bytes;
  {
    panel.spilling = true;
    ++steps_;
    lock.unlock();
    const OnExit finish([&] {
      lock.lock();
      panel.spilling = false;
      --steps_;
      changed_.notify_all();
    });
    const TimelineSpan span("write", panel.weight->layout.name, panel.bytes);
    file->file().write(home.offset, panel.slot.first(bytes), transfer);
  }
  panel.home = home;
  panel.spill = file;
  stats_.bytes_written += panel.bytes;
}

void Pool::drop(Panel& panel) {
  if (panel.state == Panel::State::kQueued) queue_.erase(std::find(queue_.begin(), queue_.end(), &panel));
  if (!panel.resident && !panel.slot.empty()) std::erase(ring_, &panel);
  arena_.give_back(panel.slot);
  panel.data = nullptr;
  panel.state = Panel::State::kAbsent;
  panel.foreseen = false;
  panel.cached.reset();
}

void Pool::grant(std::span<Need> needs, Interrupts& interrupts, Grant& grant) {
  Lock lock(mutex_);
  wait_for_turn(lock, interrupts);
  keep_plan_current();
  const auto attempt = [&] {
    std::uint64_t staging_bytes = 0;
    bool fits = true;
    for (const Need& need : needs) {
      const bool copied = need.bytes > 0 && need.lendable == nullptr;
      grant.blocks.push_back(copied ? arena_.take_low(need.bytes) : Block());
      if (!copied) continue;
      fits = fits && !grant.blocks.back().empty();
      for (const Panel& panel : need.weight->panels) {
        if (!panel.borrowed) staging_bytes = std::max(staging_bytes, slot_bytes(panel.bytes));
      }
    }
    if (fits && staging_bytes > 0) fits = !(grant.staging = arena_.take_low(staging_bytes)).empty();
    if (fits) return true;
    for (Block& block : grant.blocks) arena_.give_back(block);
    grant.blocks.clear();
    return false;
  };

  for (Need& need : needs) {
    if (need.lendable != nullptr && !need.lendable->is_settled()) need.lendable = nullptr;
  }
  if (!attempt()) {
    // A lent panel could stand in the middle of the only gap that is large enough.
    std::uint64_t total_bytes = 0;
    std::uint64_t row_bytes = 0;
    for (Need& need : needs) {
      if (need.lendable != nullptr && need.lendable->borrowed) continue;
      need.lendable = nullptr;
      total_bytes += need.bytes;
      row_bytes = std::max(row_bytes, need.weight->row_bytes);
    }
    if (total_bytes > arena_.size_bytes() || !make_room(lock, interrupts, attempt)) {
      const auto largest =
          std::max_element(needs.begin(), needs.end(), [](auto& a, auto& b) { return a.bytes < b.bytes; });
      refuse(*largest->weight,
             budget_needed(total_bytes + minus_or_zero(needs.size(), 2) * kDirectAlignment, row_bytes));
    }
  }
  for (const Need& need : needs) {
    if (need.lendable == nullptr || need.lendable->borrowed) continue;
    ++need.lendable->pins;
    ++need.lendable->uses;
    used_bytes_ += need.lendable->bytes;
  }
  grant.scope.emplace(*this);
}

void Pool::give_back(Block block, Panel* lent) {
  const Lock lock(mutex_);
  arena_.give_back(block);
  if (lent != nullptr && !lent->borrowed) --lent->pins;
  changed_.notify_all();
}

}  // namespace headrace::detail

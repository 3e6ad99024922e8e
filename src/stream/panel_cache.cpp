#include "stream/panel_cache.h"

#include <algorithm>

#include "base/on_exit.h"
#include "headrace/error.h"
#include "io/timeline_span.h"

namespace headrace::detail {
namespace {

// Runs on a reader, without the mutex. Nobody else touches the slot or the contents of a panel that is being read.
void read_panel(ReadQueue::Request& request) {
  auto& panel = static_cast<Panel&>(request);
  const TimelineSpan span("read", panel.name, panel.home.stored_bytes());
  panel.contents = panel.format == panel.home.format()
                       ? panel.home.read(panel.slot, panel.transfer)
                       : panel.home.read_widened(panel.slot, panel.transfer, panel.format);
}

bool is_movable(const Panel& panel) { return panel.pins == 0 && !panel.is_being_spilled && !panel.is_being_read(); }

bool can_leave(const Panel& panel) { return is_movable(panel) && (panel.home || !panel.could_not_spill); }

bool is_wanted(const Panel& panel) {
  return panel.claims > 0 || panel.is_guessed ||
         (panel.bytes_before && *panel.bytes_before < panel.owner.ring_share_bytes);
}

}  // namespace

PanelCache::PanelCache(Monitor& monitor, MemoryBudget& memory, ResidentSet& plan, ForkedChildren& children)
    : monitor_(monitor),
      memory_(memory),
      plan_(plan),
      children_(children),
      reads_(monitor.mutex(), read_panel, [this](ReadQueue::Request& request, std::exception_ptr failure) {
        finish_read(static_cast<Panel&>(request), std::move(failure));
      }) {}

Block PanelCache::take_slot(Panel& panel) {
  Account& account = panel.owner.account;
  const std::uint64_t bytes = slot_bytes(panel.bytes);
  if (panel.is_resident()) {
    Block slot = memory_.take_low(account, bytes);
    if (plan_.unavailable_bytes() == 0 || !plan_.streams()) return slot;
    if (!slot.empty() && memory_.arena().offset_of(slot.data()) + slot.size() <= memory_.ring_start()) return slot;
    memory_.give_back(account, slot);
    plan_.demote(panel);
  }
  return memory_.take_from_ring(account, bytes);
}

void PanelCache::vacate(Lock& lock, std::uint64_t floor) {
  const auto is_in_the_way = [&](const Panel* panel) {
    const std::uint64_t offset = memory_.arena().offset_of(panel->slot.data());
    const bool is_passing = !panel->is_resident() && offset >= memory_.ring_start();
    return offset + panel->slot.size() > floor && !is_passing && can_leave(*panel);
  };
  // A spill releases the mutex, so the panels are listed again after each.
  for (bool has_spilled = true; std::exchange(has_spilled, false);) {
    for (Panel* panel : placed()) {
      if (!is_in_the_way(panel)) continue;
      has_spilled = !panel->home;
      try_to_evict(lock, *panel);
      if (has_spilled) break;
    }
  }
}

bool PanelCache::end_copies(Lock& lock, bool waits_for_turn) {
  const std::function<bool(bool)> ender = copy_ender_;
  if (!ender) return false;
  lock.unlock();
  const bool has_ended = ender(waits_for_turn);
  lock.lock();
  return has_ended;
}

bool PanelCache::make_room(Lock& lock, Interrupts& interrupts, const std::function<bool()>& attempt) {
  if (attempt()) return true;
  const Monitor::Task seeking(monitor_, lock, Role::kSeeksRoom);
  do {
    const bool is_busy = monitor_.has_task_of_another_thread(Role::kStep) || reads_.is_reading();
    Panel* victim = choose_victim(false);
    if (victim == nullptr && !is_busy) victim = choose_victim(true);
    if (victim != nullptr) {
      try_to_evict(lock, *victim);
    } else if (is_busy || (!Monitor::is_in_scope() && monitor_.has_task(Role::kScope))) {
      monitor_.wait(lock, interrupts);
    } else if (Panel* const unspilled = find_unspilled()) {
      evict(lock, *unspilled);
    } else if (!end_copies(lock, false)) {  // A thread that is copying may be waiting for this search to end.
      return attempt();
    }
  } while (!attempt());
  return true;
}

Block PanelCache::take_room(Lock& lock, Interrupts& interrupts, const Panel& panel, std::uint64_t bytes) {
  Block block;
  const auto attempt = [&] { return !(block = memory_.take_low(panel.owner.account, bytes)).empty(); };
  if (bytes > memory_.arena().size_bytes() || !make_room(lock, interrupts, attempt)) {
    const std::int64_t steps = divide_up(panel.rows, encoding_of(panel.format).row_step());
    memory_.refuse(panel.name, budget_needed(0, panel.bytes / steps));
  }
  return block;
}

void PanelCache::start_read(Panel& panel, Block slot) {
  try {
    reads_.push(panel);
  } catch (...) {
    memory_.give_back(panel.owner.account, slot);
    throw;
  }
  const bool streams = !panel.is_resident();
  panel.transfer = is_cached(panel) ? Transfer::kBuffered : panel.owner.page_cache.choose(panel.bytes, streams);
  panel.is_left_in_cache = panel.transfer == Transfer::kBuffered && streams;
  panel.failure = nullptr;
  panel.slot = slot;
  enlist(panel);
}

void PanelCache::finish_read(Panel& panel, std::exception_ptr failure) {
  // Only an operation that is waiting for this panel is told of a failure. A guess that fails is forgotten.
  panel.failure = std::move(failure);
  if (panel.failure) {
    drop(panel);
  } else {
    panel.is_ready = true;
    panel.owner.counters.bytes_read += panel.home.stored_bytes();
  }
  monitor_.notify();
}

double PanelCache::await(Lock& lock, Interrupts& interrupts, Panel& panel) {
  if (panel.is_ready) return 0;
  const TimelineSpan span("stall", panel.name);
  const auto start = Interrupts::Clock::now();
  const OnExit count([&] { panel.owner.counters.stall_seconds += seconds_since(start); });
  reads_.hurry(panel);
  while (!panel.is_ready) {
    if (panel.failure) std::rethrow_exception(panel.failure);
    // A signal handler has forked during this wait, and this is the child, whose reads were dropped.
    if (!panel.has_place()) start_read(panel, take_room(lock, interrupts, panel, slot_bytes(panel.bytes)));
    monitor_.wait(lock, interrupts);
  }
  return seconds_since(start);
}

void PanelCache::accept(Lock& lock, Panel& panel, Block slot, const EncodedRows& contents) {
  panel.slot = slot;
  panel.contents = contents;
  panel.is_ready = true;
  enlist(panel);
  if (!panel.is_resident()) evict(lock, panel);
}

bool PanelCache::is_cached(Panel& panel) {
  if (!panel.is_cached) {
    PageCachePolicy& policy = panel.owner.page_cache;
    panel.is_cached = policy.may_use_cache() && panel.home.is_cached();
    if (std::exchange(panel.is_left_in_cache, false)) policy.report(*panel.is_cached);
  }
  return *panel.is_cached;
}

void PanelCache::drop_if_unused(Panel& panel) {
  if (panel.place_in_ring && panel.is_ready && panel.home && panel.pins == 0 && panel.claims == 0) drop(panel);
}

void PanelCache::follow_plan(Panel& panel) {
  if (panel.slot.empty()) return;
  panel.could_not_spill = false;
  // A newly resident panel is read again rather than left to block the ring.
  const bool is_in_ring = memory_.arena().offset_of(panel.slot.data()) >= memory_.ring_start();
  if (panel.is_resident() && is_in_ring && panel.home && is_movable(panel)) return drop(panel);
  delist(panel);
  enlist(panel);
}

void PanelCache::note_streaming(PanelOwner& owner, std::uint64_t bytes) {
  const std::uint64_t ring_bytes = memory_.split().ring_bytes;
  if (std::ranges::find(streaming_, &owner) == streaming_.end()) streaming_.push_back(&owner);
  std::erase_if(streaming_, [&](PanelOwner* each) {
    each->ring_share_bytes = 0;
    return each != &owner && streamed_bytes_ - each->last_streamed > ring_bytes;
  });
  owner.last_streamed = streamed_bytes_ += bytes;
  for (PanelOwner* each : streaming_) each->ring_share_bytes = ring_bytes / streaming_.size();
}

void PanelCache::prune_ring(Lock& lock) {
  for (auto next = ring_.begin(); next != ring_.end();) {
    Panel& panel = **next++;
    if (!can_leave(panel) || is_wanted(panel)) continue;
    const bool must_spill = !panel.home;
    try_to_evict(lock, panel);
    if (must_spill) next = ring_.begin();
  }
}

void PanelCache::remove(Lock& lock, Panel& panel) {
  for (Interrupts none; panel.is_being_read() || panel.is_being_spilled;) monitor_.wait(lock, none);
  drop(panel);
  if (panel.spill_file) panel.spill_file->give_back(panel.spilled);
  monitor_.notify();
}

void PanelCache::remove(const PanelOwner& owner) { std::erase(streaming_, &owner); }

void PanelCache::recover_in_child() {
  for (ReadQueue::Request* request : reads_.restart_in_child()) drop(static_cast<Panel&>(*request));
}

std::vector<Panel*> PanelCache::placed() const {
  std::vector<Panel*> panels(ring_.begin(), ring_.end());
  for (const auto& [address, panel] : residents_) panels.push_back(panel);
  return panels;
}

void PanelCache::lose(Panel& panel, const std::shared_ptr<const WeightSource>& stand_in) {
  if (!panel.home) panel.home = {{panel.format, panel.rows, {{stand_in, 0, panel.bytes}}}, panel.contents.columns};
  drop(panel);
}

// From the ring, the panel that is needed last. Of the residents the highest, so that the gap grows in one piece.
Panel* PanelCache::choose_victim(bool resident) const {
  if (resident) {
    const auto highest =
        std::find_if(residents_.rbegin(), residents_.rend(), [](const auto& each) { return can_leave(*each.second); });
    return highest == residents_.rend() ? nullptr : highest->second;
  }
  const auto last = std::find_if(ring_.rbegin(), ring_.rend(), [](const Panel* panel) { return can_leave(*panel); });
  return last == ring_.rend() ? nullptr : *last;
}

Panel* PanelCache::find_unspilled() const {
  for (Panel* panel : ring_) {
    if (is_movable(*panel)) return panel;
  }
  for (const auto& [address, panel] : residents_) {
    if (is_movable(*panel)) return panel;
  }
  return nullptr;
}

// A full disk, or one model's bad folder, must not stop the operations that have other ways to make room.
void PanelCache::try_to_evict(Lock& lock, Panel& panel) {
  try {
    evict(lock, panel);
  } catch (const HeadraceError&) {
    panel.could_not_spill = true;
  }
}

// Leaves a panel that was taken into use while it was being spilled.
void PanelCache::evict(Lock& lock, Panel& panel) {
  if (!panel.home) spill(lock, panel);
  if (panel.pins == 0) drop(panel);
}

void PanelCache::spill(Lock& lock, Panel& panel) {
  PanelOwner& owner = panel.owner;
  if (!owner.spill_file || owner.spill_file->is_inherited()) {
    owner.spill_file = std::make_shared<SpillFile>(owner.file_system.create_unnamed(owner.offload_dir), children_);
  }
  const std::shared_ptr<SpillFile> file = owner.spill_file;
  const SpillFile::Range range = file->take(panel.bytes);
  const Transfer transfer =
      panel.bytes > kLargestBouncedRead ? owner.page_cache.choose(panel.bytes, true) : Transfer::kBuffered;
  const Block bytes = panel.slot.first(transfer == Transfer::kDirect ? range.bytes : panel.bytes);
  try {
    const Monitor::Task writing(monitor_, lock, Role::kStep, [&](bool) { panel.is_being_spilled = false; });
    panel.is_being_spilled = true;
    lock.unlock();
    const TimelineSpan span("write", panel.name, panel.bytes);
    file->file()->write(range.offset, bytes, transfer);
  } catch (...) {
    file->give_back(range);
    throw;
  }
  panel.home = {{panel.format, panel.rows, {file_extent(file->file(), range.offset, panel.bytes)}},
                panel.contents.columns};
  panel.spill_file = file;
  panel.spilled = range;
  owner.counters.bytes_written += panel.bytes;
}

void PanelCache::drop(Panel& panel) {
  reads_.cancel(panel);
  delist(panel);
  memory_.give_back(panel.owner.account, panel.slot);
  panel.is_ready = panel.is_foreseen = false;
  panel.is_cached.reset();
}

void PanelCache::enlist(Panel& panel) {
  if (panel.is_resident()) {
    residents_.emplace(panel.slot.data(), &panel);
  } else {
    panel.place_in_ring = ring_.insert(ring_.end(), &panel);
  }
}

void PanelCache::delist(Panel& panel) {
  if (const auto place = std::exchange(panel.place_in_ring, std::nullopt)) {
    ring_.erase(*place);
  } else {
    residents_.erase(panel.slot.data());
  }
}

}  // namespace headrace::detail

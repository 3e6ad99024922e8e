// The panels that have a place in a budget's memory: reading them in, and dropping or spilling them to make room.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <vector>

#include "stream/monitor.h"
#include "stream/panel.h"

namespace headrace::detail {

// Hold the monitor's mutex for every call. Those that take the lock may release it for a while.
class PanelCache {
 public:
  PanelCache(Monitor& monitor, MemoryBudget& memory, ResidentSet& plan, ForkedChildren& children);

  // A block for the panel, among the residents or in the ring as the plan says. Empty if there is no gap. A resident
  // for which reservations have left no gap stops being one.
  Block take_slot(Panel& panel);
  // Evicts what it can of the panels that reach beyond `floor`, but for those that are passing through the ring.
  void vacate(Lock& lock, std::uint64_t floor);
  // Makes room until `attempt` succeeds. False if that can never be. Throws a spill's error only if no other panel
  // can leave.
  bool make_room(Lock& lock, Interrupts& interrupts, const std::function<bool()>& attempt);
  // A block anywhere, for work on `panel`. Throws BudgetError.
  Block take_room(Lock& lock, Interrupts& interrupts, const Panel& panel, std::uint64_t bytes);
  // Panels that are being copied to a device cannot be dropped. `end_copies` waits for those copies, with the mutex
  // released, and says whether there were any. Without `waits_for_turn` it gives up if another thread is copying.
  bool end_copies(Lock& lock, bool waits_for_turn);
  void set_copy_ender(std::function<bool(bool waits_for_turn)> ender) { copy_ender_ = std::move(ender); }

  // The panel has no place yet, and takes over the slot.
  void start_read(Panel& panel, Block slot);
  std::size_t pending_reads() const { return reads_.size(); }
  // Waits until a pinned panel is ready, and returns how many seconds that took. Throws what its read threw.
  double await(Lock& lock, Interrupts& interrupts, Panel& panel);
  // Gives a panel with no home the slot that its values were written to. It is spilled at once unless it is resident.
  void accept(Lock& lock, Panel& panel, Block slot, const EncodedRows& contents);
  // Whether the page cache holds the panel. The answer is kept until the panel has been used.
  static bool is_cached(Panel& panel);

  // Drops a panel of the ring that has been used, unless it is pinned or claimed.
  void drop_if_unused(Panel& panel);
  // Call it when a new plan has changed whether the panel is resident.
  void follow_plan(Panel& panel);
  // Says that an owner is about to stream so many bytes, and divides the ring among those that have lately.
  void note_streaming(PanelOwner& owner, std::uint64_t bytes);
  // Drops what a wrong guess, or a new plan, has left in the ring.
  void prune_ring(Lock& lock);

  // For a panel that no weight has any more, and for an owner that has no panels.
  void remove(Lock& lock, Panel& panel);
  void remove(const PanelOwner& owner);
  void recover_in_child();
  // The panels that have a slot.
  std::vector<Panel*> placed() const;
  // For a panel whose slot has lost its bytes. It is read from its home again, or from `stand_in` if it has none.
  void lose(Panel& panel, const std::shared_ptr<const WeightSource>& stand_in);

 private:
  Panel* choose_victim(bool resident) const;
  Panel* find_unspilled() const;
  void evict(Lock& lock, Panel& panel);
  void try_to_evict(Lock& lock, Panel& panel);
  void spill(Lock& lock, Panel& panel);
  void drop(Panel& panel);
  void enlist(Panel& panel);
  void delist(Panel& panel);
  void finish_read(Panel& panel, std::exception_ptr failure);

  Monitor& monitor_;
  MemoryBudget& memory_;
  ResidentSet& plan_;
  ForkedChildren& children_;
  // Each panel that has a slot is in one of these two.
  std::list<Panel*> ring_;                        // The oldest is first.
  std::map<const std::byte*, Panel*> residents_;  // By address.
  std::vector<PanelOwner*> streaming_;
  std::uint64_t streamed_bytes_ = 0;  // The clock by which owners count as streaming.
  ReadQueue reads_;
  std::function<bool(bool)> copy_ender_;
};

}  // namespace headrace::detail

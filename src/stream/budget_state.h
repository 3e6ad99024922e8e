// The inside of a Budget: the parts that its stores share, all under the monitor's mutex.
#pragma once

#include <memory>
#include <vector>

#include "stream/panel_cache.h"
#include "stream/pinned_pages.h"

namespace headrace::detail {

class Uplink;

class BudgetState {
 public:
  // A budget that `follows_the_machine` leaves unused what other work has taken by the time that a store joins it.
  BudgetState(std::uint64_t bytes, bool follows_the_machine);
  BudgetState(const BudgetState&) = delete;
  ~BudgetState();

  // These three take the mutex themselves.
  void join(PanelOwner& owner);
  void leave(PanelOwner& owner);
  StoreStats stats() const;

  // Hold the mutex for these.
  void keep_plan_current(const PanelOwner& in_use);
  void replan();
  // Takes bytes from what the resident set may plan with, or with a negative number gives them back.
  void set_aside(std::int64_t bytes);
  std::uint64_t reserved_bytes() const { return reserved_bytes_; }
  bool has_spill_files() const;
  void recover_in_child();

  Monitor monitor;
  MemoryBudget memory;
  ResidentSet residents;
  PanelCache cache;
  // The way to devices, if any is in use. It pins pages, which then cannot be given back to the system.
  std::weak_ptr<Uplink> uplink;
  PinnedPages pinned_pages{memory.arena(), cache};

 private:
  const bool follows_the_machine_;
  std::vector<PanelOwner*> owners_;
  StoreStats counters_of_the_gone_;
  std::uint64_t reserved_bytes_ = 0;
  std::uint64_t taken_by_others_bytes_ = 0;
};

// Adds the counters of reads, writes and waits.
void add_counters(StoreStats& sums, const StoreStats& more);

}  // namespace headrace::detail

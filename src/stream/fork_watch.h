// Keeps budgets usable in a forked child, which has the parent's memory and none of its other threads. Thread-safe.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "io/forked_children.h"

namespace headrace::detail {

class BudgetState;

class ForkWatch {
 public:
  // Never destroyed: stores may outlive static objects.
  static ForkWatch& instance();

  void add(BudgetState& budget);
  void remove(BudgetState& budget);
  // A child counts as ended at once, unless a budget has a spill file or `watch_every_child` has been called.
  ForkedChildren& children() { return children_; }
  void watch_every_child() { watches_every_child_ = true; }
  // No fork happens while this is held, so it can guard the process's other state too.
  std::mutex& mutex() { return mutex_; }

 private:
  ForkWatch();
  void before_fork();
  void after_fork(bool in_child);

  std::mutex mutex_;
  std::vector<BudgetState*> budgets_;
  ForkedChildren children_;
  std::atomic<bool> watches_every_child_ = false;
};

}  // namespace headrace::detail

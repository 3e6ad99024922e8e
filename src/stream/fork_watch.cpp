#include "stream/fork_watch.h"

#include <pthread.h>

#include <algorithm>

#include "stream/budget_state.h"

namespace headrace::detail {

ForkWatch& ForkWatch::instance() {
  static auto* const watch = new ForkWatch;
  return *watch;
}

ForkWatch::ForkWatch() {
  pthread_atfork([] { instance().before_fork(); }, [] { instance().after_fork(false); },
                 [] { instance().after_fork(true); });
}

void ForkWatch::add(BudgetState& budget) {
  const std::lock_guard lock(mutex_);
  budgets_.push_back(&budget);
}

void ForkWatch::remove(BudgetState& budget) {
  const std::lock_guard lock(mutex_);
  std::erase(budgets_, &budget);
}

void ForkWatch::before_fork() {
  mutex_.lock();
  for (BudgetState* budget : budgets_) {
    budget->monitor.mutex().lock();
    budget->pinned_pages.before_fork();
  }
  children_.before_fork(watches_every_child_ || std::ranges::any_of(budgets_, &BudgetState::has_spill_files));
}

void ForkWatch::after_fork(bool in_child) {
  in_child ? children_.after_fork_in_child() : children_.after_fork_in_parent();
  for (BudgetState* budget : budgets_) {
    if (in_child) budget->recover_in_child();
    budget->pinned_pages.after_fork(in_child);
    budget->monitor.mutex().unlock();
  }
  mutex_.unlock();
}

}  // namespace headrace::detail

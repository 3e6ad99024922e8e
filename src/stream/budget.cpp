// The public side of a budget.
#include <algorithm>

#include "headrace/internal/budgets.h"
#include "headrace/memory.h"
#include "stream/fork_watch.h"
#include "stream/store_state.h"

namespace headrace {

using detail::BudgetState;

Budget::Budget(std::uint64_t bytes) : state_(std::make_shared<BudgetState>(bytes, false)) {}

Budget Budget::by_default() {
  static auto* const shared = new std::weak_ptr<BudgetState>;
  std::shared_ptr<BudgetState> own;
  // A budget registers itself under this same mutex, so it is made outside it, and the first one to be ready wins.
  for (;; own = std::make_shared<BudgetState>(default_budget().bytes, true)) {
    const std::lock_guard lock(detail::ForkWatch::instance().mutex());
    if (shared->expired()) *shared = own;
    if (auto state = shared->lock()) return Budget(std::move(state));
  }
}

std::uint64_t Budget::bytes() const { return state_->memory.bytes(); }

StoreStats Budget::stats() const { return state_->stats(); }

StoreStats total_stats(std::span<const WeightStore> stores) {
  StoreStats total;
  std::vector<const WeightStore*> counted;
  std::vector<std::pair<Budget, std::uint64_t>> peaks;
  for (const WeightStore& store : stores) {
    if (std::ranges::any_of(counted, [&](const WeightStore* each) { return *each == store; })) continue;
    counted.push_back(&store);
    const StoreStats own = store.stats();
    detail::add_counters(total, own);
    total.held_bytes += own.held_bytes;
    auto peak = std::ranges::find(peaks, store.budget(), &decltype(peaks)::value_type::first);
    if (peak == peaks.end()) peak = peaks.insert(peak, {store.budget(), 0});
    peak->second += own.peak_bytes;
  }
  for (const auto& [budget, peak_bytes] : peaks) {
    total.budget_bytes += budget.bytes();
    // Stores that share a budget may have had their peaks at different times.
    total.peak_bytes += std::min(peak_bytes, budget.stats().peak_bytes);
  }
  return total;
}

}  // namespace headrace

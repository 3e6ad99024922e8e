// The inside of a WeightStore: one model's weights, in a budget that others may share.
#pragma once

#include <memory>

#include "plan/core_sharing.h"
#include "stream/budget_state.h"
#include "stream/prefetcher.h"
#include "stream/weight_state.h"

namespace headrace::detail {

// The methods take the budget's mutex themselves. Hold it to use the public fields.
class StoreState {
  const StoreOptions options_;
  const std::shared_ptr<BudgetState> budget_;
  Catalog catalog_;

 public:
  explicit StoreState(const StoreOptions& options);
  StoreState(const StoreState&) = delete;
  ~StoreState();

  const StoreOptions& options() const { return options_; }
  BudgetState& budget() const { return *budget_; }
  const std::shared_ptr<BudgetState>& shared_budget() const { return budget_; }
  StoreStats stats() const;

  // Takes a weight that has been cut into panels, and gives those with neither a home nor a place their values.
  void add(WeightState& weight, const RowWriter& write_rows);
  void remove(WeightState& weight);
  void load_resident(const Progress& progress);

  PanelOwner owner;
  Prefetcher prefetcher;
  CoreSharingByRows cores;

 private:
  void fill(Panel& panel, std::int64_t columns, const RowWriter& write_rows);
};

// Says that so many more rows of a weight's panel `index` are resident on a device, or fewer if `rows` is negative.
// What stays there need not stay here. Hold the budget's mutex.
void count_on_device(WeightState& weight, std::size_t index, std::int64_t rows);

}  // namespace headrace::detail

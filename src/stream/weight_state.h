// A weight as its store sees it.
#pragma once

#include <memory>
#include <vector>

#include "headrace/weight_store.h"
#include "plan/catalog.h"
#include "stream/panel.h"

namespace headrace::detail {

struct WeightState : CatalogEntry, std::enable_shared_from_this<WeightState> {
  // Throws ArgumentError if no weight can have the layout's format.
  WeightState(std::shared_ptr<StoreState> owner, WeightLayout description);
  WeightState(const WeightState&) = delete;
  ~WeightState();

  // The index of the panel that holds a row.
  std::size_t index_of(std::int64_t row) const;
  Panel& panel_of(std::int64_t row) const { return *panels[index_of(row)]; }
  // Those that hold rows [first_row, end_row), which is not empty.
  PanelSpan panels_of(std::int64_t first_row, std::int64_t end_row) const;

  const std::shared_ptr<StoreState> store;
  const std::uint64_t row_bytes;               // In the layout's format.
  std::vector<std::shared_ptr<Panel>> panels;  // Fixed once the store has the weight.
  bool is_in_store = false;
  std::vector<std::int64_t> rows_on_device;  // For each panel, once a device keeps any. The budget's mutex guards it.
};

// The way from the public classes to what they refer to.
struct StoreAccess {
  static const std::shared_ptr<WeightState>& state(const Weight& weight) { return weight.state_; }
  static const std::shared_ptr<StoreState>& state(const WeightStore& store) { return store.state_; }
  static const std::shared_ptr<BudgetState>& state(const Budget& budget) { return budget.state_; }
  static Weight weight(std::shared_ptr<WeightState> state) { return Weight(std::move(state)); }
  static Budget budget(std::shared_ptr<BudgetState> state) { return Budget(std::move(state)); }
};

struct ValueRange {
  std::int64_t first = 0;
  std::int64_t end = 0;
};

// As WeightStore::add_edited, for several ranges. They are in order, not empty, and do not overlap.
Weight add_edited(const std::shared_ptr<StoreState>& store, WeightLayout layout, const Weight& source,
                  std::span<const ValueRange> ranges, const WeightStore::Edit& edit, const Execution& execution);

}  // namespace headrace::detail

// What the users of a shared budget need beside the store's public methods. All of it is thread-safe.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "headrace/weight_store.h"

namespace headrace {

// Takes memory for something other than weights out of a store's budget, until the lease is gone. The resident set
// shrinks to make room. More than 64 KiB are aligned for direct I/O. Throws BudgetError, which names `purpose`.
Lease reserve_memory(WeightStore& store, std::uint64_t bytes, std::string_view purpose);

struct BudgetRoom {
  std::uint64_t most_bytes = 0;  // Could be reserved if nothing else were.
  std::uint64_t free_bytes = 0;  // Can still be reserved, with the ring left whole and favoured stores mostly.
  std::uint64_t beside_weights_bytes = 0;  // What the budget has beyond all its weights, reserved or not.
  std::uint64_t weight_bytes = 0;          // Of this store, resident or not.
};
BudgetRoom budget_room(const WeightStore& store);
// A budget in which this store would find so many `free_bytes`.
std::uint64_t budget_with_room_for(const WeightStore& store, std::uint64_t bytes);

// Puts a store's weights before those of the budget's other stores, even while it is idle.
void set_favoured(const WeightStore& store, bool is_favoured);

// A part of a budget that goes back to the system, so that the process can use as much elsewhere, such as for tensors.
// Not thread-safe.
class Allowance {
 public:
  explicit Allowance(WeightStore store) : store_(std::move(store)) {}

  std::uint64_t bytes() const;
  // Comes as near to `bytes` as the budget's free room allows.
  void resize(std::uint64_t bytes);

 private:
  WeightStore store_;
  std::vector<Lease> pieces_;
};

// The figures of several stores together. A store or a budget that appears more than once is counted once.
StoreStats total_stats(std::span<const WeightStore> stores);

}  // namespace headrace

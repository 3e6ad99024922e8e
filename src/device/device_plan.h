// A device's weights, and what the host's own policies make of them: which pieces stay, and which are needed next.
// Not thread-safe.
#pragma once

#include <map>
#include <memory>

#include "device/device_cache.h"

namespace headrace::detail {

// Throws BudgetError if that is too little.
BudgetSplit split_for_device(std::uint64_t budget_bytes);

class DevicePlan {
 public:
  DevicePlan(const BudgetSplit& split, DeviceCache& cache) : split_(split), cache_(cache), residents_(split, true) {}
  DevicePlan(const DevicePlan&) = delete;
  ~DevicePlan();

  // The device's side of a weight, which is made the first time. It does not keep the weight alive.
  DeviceWeight& adopt(const std::shared_ptr<WeightState>& host);
  // Null unless it has been adopted.
  DeviceWeight* find(const std::shared_ptr<WeightState>& host);
  bool is_current(const DeviceWeight& in_use) const;
  void keep_current(const DeviceWeight& in_use);
  // As ResidentSet::set_favoured. It does nothing for a store with no weights here.
  void set_favoured(const std::shared_ptr<StoreState>& store, bool is_favoured);
  // Copies the pieces that stay.
  void load_resident(const Execution& execution);
  // Each model's, in the order in which they were declared.
  std::vector<DeviceWeight*> weights_in_order();
  // A widened copy is of no use for another dtype, so such a weight stays as it is stored from then on.
  void note_dtype(DeviceWeight& weight, DType dtype);
  // Waits until no copy reads the host's memory.
  void finish_copies();

  // These rows are about to be used. Tells the cache of them, and of what is expected after them.
  void foresee(DeviceWeight& weight, std::int64_t first_row, std::int64_t end_row, UseKind kind);
  // Tells the cache of the weight's experts that have been chosen, and of what is expected after them.
  void foresee_chosen(DeviceWeight& weight) { expect_after({&weight, 0, 0}, {}); }
  // Empty unless the weight is a router whose experts may need copies. Else the router that follows it, or null.
  std::optional<DeviceWeight*> router_after(const DeviceWeight& weight);
  // As Routing::guess. The likely experts are then expected, each where it comes among the other weights.
  void guess_experts(DeviceWeight& router, std::span<const float> scores, std::span<const float> next_scores,
                     std::int64_t rows);
  void note_use(Piece& piece) { residents_.note_use(piece); }

  // Throws BudgetError unless `leased_bytes` fit beside a piece of the weight.
  void check_fit(const WeightLayout& layout, std::uint64_t leased_bytes) const;
  // Drops every piece, and grows the arena if `bytes` need that.
  void start_afresh(std::uint64_t bytes);

 private:
  std::uint64_t working_bytes(const DeviceWeight& weight) const;
  void forget_the_dead();
  void replan();
  // Chooses the weights that stay widened, and returns how much of `spare_bytes` that takes.
  std::uint64_t plan_widening(std::uint64_t spare_bytes);
  void set_stays_widened(DeviceWeight& weight, bool stays_widened);
  void expect_after(const RowRange& use, std::deque<Piece*> upcoming);

  const BudgetSplit split_;
  DeviceCache& cache_;
  ResidentSet residents_;
  std::map<std::weak_ptr<StoreState>, DeviceModel, std::owner_less<>> models_;
  std::map<std::weak_ptr<WeightState>, DeviceWeight, std::owner_less<>> weights_;
};

}  // namespace headrace::detail

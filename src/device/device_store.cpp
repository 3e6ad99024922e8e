#include "device/device_leases.h"
#include "headrace/error.h"
#include "headrace/internal/device_operations.h"

namespace headrace {

DeviceStore::DeviceStore(std::shared_ptr<Device> device, std::uint64_t budget_bytes) {
  if (!device) throw ArgumentError("A DeviceStore needs a device. Pass one.");
  state_ = std::make_shared<detail::DeviceState>(std::move(device), budget_bytes);
}

void DeviceStore::add(const Weight& weight) {
  const std::lock_guard lock(state_->mutex);
  state_->plan.adopt(detail::StoreAccess::state(weight));
}

void DeviceStore::load_resident(const Execution& execution) {
  const std::lock_guard lock(state_->mutex);
  state_->plan.load_resident(execution);
  // A new plan may forget a weight that has died, so the living are held until the end.
  std::vector<std::shared_ptr<detail::WeightState>> to_widen;
  for (const detail::DeviceWeight* weight : state_->plan.weights_in_order()) {
    if (auto host = weight->host.lock(); host && weight->stays_widened) to_widen.push_back(std::move(host));
  }
  for (const auto& host : to_widen) prepare(*state_, state_->plan.adopt(host), host->layout.compute_dtype, execution);
  state_->plan.finish_copies();
}

DeviceStats DeviceStore::stats() const {
  const std::lock_guard lock(state_->mutex);
  DeviceStats stats = state_->cache.stats();
  stats.budget_bytes = state_->split.budget_bytes;
  return stats;
}

void DeviceStore::multiply(const Weight& weight, const View& view, DType dtype, const Execution& execution,
                           const std::function<void(const DevicePart&)>& launch) {
  const auto widen_and_launch = [&](const DevicePart& part, const std::optional<internal::Widening>& widening) {
    if (widening) state_->cache.device()->start_widening(widening->source, widening->offset, dtype);
    launch(part);
  };
  internal::multiply_as_stored(*this, weight, view, dtype, execution, widen_and_launch);
}

void DeviceStore::with_leases(std::span<const LeaseRequest> requests, const Execution& execution,
                              const std::function<void(std::vector<std::uint64_t>)>& launch) {
  if (requests.empty()) return launch({});
  const std::lock_guard lock(state_->mutex);
  detail::with_leases(*state_, requests, execution, launch);
}

std::uint64_t internal::resident_room(DeviceStore& store) {
  // A product decodes in one scratch, into another.
  const BudgetSplit& split = detail::DeviceState::of(store).split;
  return split.room_for_some(2 * split.scratch_bytes);
}

void internal::set_favoured(DeviceStore& store, const WeightStore& host, bool is_favoured) {
  detail::DeviceState& state = detail::DeviceState::of(store);
  const std::lock_guard lock(state.mutex);
  state.plan.set_favoured(detail::StoreAccess::state(host), is_favoured);
}

}  // namespace headrace

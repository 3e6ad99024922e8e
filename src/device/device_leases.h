// A device's weights in one block each, for operations that cannot work in parts.
#pragma once

#include "device/device_state.h"

namespace headrace::detail {

// As DeviceStore::with_leases, for at least one request. Hold the state's mutex.
void with_leases(DeviceState& state, std::span<const LeaseRequest> requests, const Execution& execution,
                 const std::function<void(std::vector<std::uint64_t>)>& launch);

}  // namespace headrace::detail

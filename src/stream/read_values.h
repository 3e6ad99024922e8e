#pragma once

#include "stream/panel.h"

namespace headrace::detail {

// Throws unless the weight has these values, and they can be had as `dtype`.
void check_values(const WeightState& weight, std::int64_t first, std::int64_t count, DType dtype);

// Weight::read, for arguments that have been checked. `staging` is as in WalkOptions. Returns how many were clamped.
std::uint64_t read_values(WeightState& weight, std::int64_t first, std::int64_t count, void* destination, DType dtype,
                          const Execution& execution, Block staging = {}, Overflow overflow = Overflow::kAsPyTorch);

}  // namespace headrace::detail

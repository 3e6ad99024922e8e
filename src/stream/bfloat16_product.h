// A product in bfloat16 with many rows, with nothing widened. The processor's matrix instructions do it where they can,
// and otherwise the front end's BLAS does, a panel at a time.
#pragma once

#include "stream/region.h"

namespace headrace::detail {

// Whether that beats the engine's kernels. The shapes have been checked.
bool is_faster_in_bfloat16(WeightState& weight, const ConstActivations& x, const Region& region,
                           const ConstActivations& bias, const Activations& y, const Execution& execution);
// Only where `is_faster_in_bfloat16` holds.
void multiply_in_bfloat16(WeightState& weight, const ConstActivations& x, const Region& region,
                          const ConstActivations& bias, const Activations& y, const Execution& execution);

}  // namespace headrace::detail

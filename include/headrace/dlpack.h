// Lending weights to any framework.
#pragma once

#include "headrace/weight_store.h"

struct DLManagedTensor;  // From DLPack's own header, which the consumer brings.

namespace headrace {

// A lease's values as a contiguous CPU tensor, with no copy. The consumer owns the result, and the lease lasts until it
// calls the deleter, on any thread. It may write only to a writable lease. Throws ArgumentError if `dtype` and `shape`
// do not account for exactly the lease's bytes.
DLManagedTensor* to_dlpack(Lease lease, DType dtype, const Shape& shape);

}  // namespace headrace

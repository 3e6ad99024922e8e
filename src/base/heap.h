// The C library keeps the pages of freed tensors, and they count against the process until they are given back.
#pragma once

#include <cstdint>

namespace headrace {

// Gives them back. It takes milliseconds, and pages that are used again must be faulted in. Thread-safe.
void trim_heap();
// For work that frees tensors as it goes. It trims each time that enough bytes of weights or gradients have been
// counted.
void trim_heap_after(std::uint64_t bytes);

}  // namespace headrace

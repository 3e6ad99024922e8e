#pragma once

#include <span>

namespace headrace {

// Zeroes memory that is likely to be newly allocated. Faulting in a large block's pages takes several times as long as
// writing to them, so the threads share it, and it asks for huge pages. That advice lasts until the block is unmapped.
void zero_new_memory(std::span<float> values, int threads);

}  // namespace headrace

#pragma once

#include <span>

namespace headrace {

// Zeroes memory that was just allocated. A large block is new to the process, and faulting in its pages takes several
// times as long as writing to them. So it asks for huge pages, and the threads share it.
void zero_new_memory(std::span<float> values, int threads);

}  // namespace headrace

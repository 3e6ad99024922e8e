// The C library keeps the pages of freed tensors, and they count against the process until they are given back.
#pragma once

namespace headrace {

// Gives them back. It takes milliseconds, and pages that are used again must be faulted in. Thread-safe.
void trim_heap();

}  // namespace headrace

#pragma once

#include <cstdint>
#include <functional>

namespace headrace {

// Told now and then how far a long call has come, always on the thread that made the call. It may throw to stop the
// call, which then cleans up and lets the exception through. An empty function is allowed.
using Progress = std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)>;

}  // namespace headrace

// The limits on this process, one by one. headrace/memory.h combines those on memory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "headrace/memory.h"

namespace headrace {

// What this process may still map under 'ulimit -v' and 'ulimit -d', whether or not it touches it. Empty if neither is
// set. The origin is the name of the tighter one.
std::optional<AvailableMemory> mappable_memory(const std::filesystem::path& root = "/");

// This rank's share of the free memory, less headroom. Limits on mappings do not bound the page cache.
std::uint64_t page_cache_room(const std::filesystem::path& root = "/");

// How many cores' time the tightest cgroup above this process allows it. Empty if none sets a quota.
std::optional<double> processor_quota(const std::filesystem::path& root = "/");

}  // namespace headrace

// Bytes that rest nowhere, and are made from other bytes whenever they are read.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "headrace/weight_store.h"

namespace headrace {

// The bytes come in units of equal size. Both functions take a range of units, and are called on any thread.
struct Computation {
  std::int64_t units = 0;
  std::uint64_t unit_bytes = 0;
  std::int64_t most_units = 1;  // That are made at once. They are held outside the budget.
  std::function<void(std::int64_t first, std::int64_t count, std::span<std::byte> destination)> write;
  std::function<bool(std::int64_t first, std::int64_t count)> is_cached{};  // As WeightSource's. By default, never.
};

Extent computed_extent(Computation computation);

}  // namespace headrace

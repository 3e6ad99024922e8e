#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "base/parallel.h"

namespace headrace {

// Calls `work(begin, end)` on ranges that cover [0, count) and begin at multiples of `step`. `cost` is the number of
// elements that the whole job touches: a small job is done before another thread would wake.
template <typename Work>
void split_over_threads(std::int64_t count, std::int64_t step, std::int64_t cost, int threads, const Work& work) {
  constexpr std::int64_t kLeastCostPerThread = 1 << 15;
  const std::int64_t steps = (count + step - 1) / step;
  const std::int64_t parts = std::min({std::int64_t{threads}, steps, cost / kLeastCostPerThread});
  if (parts <= 1) return work(0, count);
  const auto do_part = [&](int part) {
    work(steps * part / parts * step, std::min(count, steps * (part + 1) / parts * step));
  };
  // A reference spares std::function its allocation.
  run_in_parallel(static_cast<int>(parts), std::cref(do_part));
}

}  // namespace headrace

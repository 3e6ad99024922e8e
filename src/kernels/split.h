#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "base/arithmetic.h"
#include "base/parallel.h"

namespace headrace {

inline constexpr std::int64_t kLeastCostPerThread = 1 << 15;

// Calls `work(begin, end)` on ranges that cover [0, count) and begin at multiples of `step`. `cost` is the number of
// elements that the whole job touches: a small job is done before another thread would wake.
template <typename Work>
void split_over_threads(std::int64_t count, std::int64_t step, std::int64_t cost, int threads, const Work& work) {
  const std::int64_t steps = (count + step - 1) / step;
  const std::int64_t parts = std::min({std::int64_t{threads}, steps, cost / kLeastCostPerThread});
  if (parts <= 1) return work(0, count);
  const auto do_part = [&](int part) {
    work(steps * part / parts * step, std::min(count, steps * (part + 1) / parts * step));
  };
  // A reference spares std::function its allocation.
  run_in_parallel(static_cast<int>(parts), std::cref(do_part));
}

// As split_over_threads, but each thread does its range in several calls, and then helps with what is left of the
// others'. So a core that is slower, or is interrupted, holds up the rest for one call at most.
template <typename Work>
void share_between_threads(std::int64_t count, std::int64_t step, std::int64_t cost, int threads, const Work& work) {
  constexpr std::int64_t kCallsPerThread = 16;
  const std::int64_t steps = (count + step - 1) / step;
  const std::int64_t parts = std::min({std::int64_t{threads}, steps, cost / kLeastCostPerThread});
  if (parts <= 1) return work(0, count);
  const std::int64_t call_steps = (steps + parts * kCallsPerThread - 1) / (parts * kCallsPerThread);
  struct alignas(kCacheLineBytes) Progress {
    std::atomic<std::int64_t> steps{0};
  };
  std::vector<Progress> progress(parts);
  const auto do_part = [&](int own) {
    for (std::int64_t turn = 0; turn < parts; ++turn) {
      const std::int64_t part = (own + turn) % parts;
      const std::int64_t begin = steps * part / parts;
      const std::int64_t end = steps * (part + 1) / parts;
      std::atomic<std::int64_t>& taken = progress[part].steps;
      while (begin + taken.load(std::memory_order_relaxed) < end) {
        const std::int64_t first = begin + taken.fetch_add(call_steps, std::memory_order_relaxed);
        if (first < end) work(first * step, std::min(count, std::min(end, first + call_steps) * step));
      }
    }
  };
  run_in_parallel(static_cast<int>(parts), std::cref(do_part));
}

}  // namespace headrace

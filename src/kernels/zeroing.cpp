#include "kernels/zeroing.h"

#include <algorithm>
#include <cstdint>

#include "io/huge_pages.h"
#include "kernels/split.h"

namespace headrace {

void zero_new_memory(std::span<float> values, int threads) {
  // Smaller blocks gain little. Most lie in the heap, where the advice would pass to whatever takes their place.
  const bool is_large = values.size_bytes() >= 4 * kHugePageBytes;
  if (is_large) prefer_huge_pages(std::as_writable_bytes(values));
  const std::int64_t count = std::ssize(values);
  split_over_threads(count, 1, count, is_large ? threads : 1, [&](std::int64_t begin, std::int64_t end) {
    std::ranges::fill(values.subspan(begin, end - begin), 0.0F);
  });
}

}  // namespace headrace

#include "base/free_ranges.h"

#include <algorithm>
#include <iterator>

#include "base/arithmetic.h"

namespace headrace {

FreeRanges::FreeRanges(std::uint64_t bytes) {
  if (bytes > 0) gaps_.emplace(0, bytes);
}

std::optional<std::uint64_t> FreeRanges::take_lowest(std::uint64_t bytes, std::uint64_t alignment) {
  for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
    const std::uint64_t offset = round_up(gap->first, alignment);
    if (offset + bytes <= gap->second) return cut(gap, offset, bytes);
  }
  return std::nullopt;
}

std::optional<std::uint64_t> FreeRanges::take_highest(std::uint64_t bytes, std::uint64_t alignment,
                                                      std::uint64_t least_offset, std::uint64_t end) {
  for (auto gap = gaps_.rbegin(); gap != gaps_.rend() && std::min(gap->second, end) >= least_offset + bytes; ++gap) {
    const std::uint64_t offset = round_down(std::min(gap->second, end) - bytes, alignment);
    if (offset >= gap->first && offset >= least_offset) return cut(std::prev(gap.base()), offset, bytes);
  }
  return std::nullopt;
}

std::uint64_t FreeRanges::cut(Gaps::iterator gap, std::uint64_t offset, std::uint64_t bytes) {
  if (offset + bytes < gap->second) gaps_.emplace(offset + bytes, gap->second);
  if (offset > gap->first) {
    gap->second = offset;
  } else {
    gaps_.erase(gap);
  }
  return offset;
}

void FreeRanges::give_back(std::uint64_t offset, std::uint64_t bytes) {
  std::uint64_t end = offset + bytes;
  auto after = gaps_.lower_bound(offset);
  if (after != gaps_.end() && after->first == end) {
    end = after->second;
    after = gaps_.erase(after);
  }
  if (after != gaps_.begin() && std::prev(after)->second == offset) {
    std::prev(after)->second = end;
  } else {
    gaps_.emplace_hint(after, offset, end);
  }
}

}  // namespace headrace

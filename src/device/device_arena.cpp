#include "device/device_arena.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace headrace::detail {

void DeviceArena::resize(std::uint64_t bytes) {
  device_.synchronize();
  fences_.clear();
  free_ = FreeRanges(size_bytes_ = 0);
  device_.allocate(bytes);
  free_ = FreeRanges(size_bytes_ = bytes);
}

DeviceBlock DeviceArena::take(std::uint64_t bytes, Device::Stream stream, std::optional<std::uint64_t> zone_bytes) {
  bytes = round_up(std::max<std::uint64_t>(bytes, 1), kAlignment);
  const auto offset = zone_bytes
                          ? free_.take_highest(bytes, kAlignment, minus_or_zero(size_bytes_, *zone_bytes), size_bytes_)
                          : free_.take_lowest(bytes, kAlignment);
  if (!offset) return {};
  const std::uint64_t end = *offset + bytes;
  auto fence = fences_.upper_bound(*offset);
  if (fence != fences_.begin() && std::prev(fence)->second.end > *offset) --fence;
  try {
    for (auto each = fence; each != fences_.end() && each->first < end; ++each) {
      device_.hold_back(stream, each->second.event);
    }
  } catch (...) {
    free_.give_back(*offset, bytes);
    throw;
  }
  while (fence != fences_.end() && fence->first < end) {
    if (fence->second.end > end) fences_.emplace(end, fence->second);
    if (fence->first < *offset) {
      (fence++)->second.end = *offset;
    } else {
      fence = fences_.erase(fence);
    }
  }
  held_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, held_bytes_);
  return {*offset, bytes};
}

bool DeviceArena::has_room_below(std::uint64_t bytes, std::uint64_t end) const {
  bytes = round_up(bytes, kAlignment);
  return std::ranges::any_of(free_.gaps(),
                             [&](const auto& gap) { return gap.first + bytes <= std::min(gap.second, end); });
}

void DeviceArena::give_back(DeviceBlock& block, const Device::Event& fence) {
  if (!block) return;
  if (fence) fences_.emplace(block.offset, Fence{block.offset + block.bytes, fence});
  free_.give_back(block.offset, block.bytes);
  held_bytes_ -= block.bytes;
  block = {};
}

}  // namespace headrace::detail

#include "io/arena.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "headrace/file_system.h"

namespace headrace {
namespace {

std::uint64_t alignment_of(std::uint64_t bytes) {
  return bytes > Arena::kLargestUnalignedBlock ? kDirectAlignment : kCacheLineBytes;
}

}  // namespace

Arena::Arena(std::uint64_t bytes) : pages_(bytes), free_(bytes) {}

Block Arena::take_low(std::uint64_t bytes) {
  bytes = round_up(bytes, kCacheLineBytes);
  return hold(free_.take_lowest(bytes, alignment_of(bytes)), bytes);
}

Block Arena::take_high(std::uint64_t bytes, std::uint64_t zone_bytes) {
  bytes = round_up(bytes, kCacheLineBytes);
  const std::uint64_t first = minus_or_zero(size_bytes(), zone_bytes);
  return hold(free_.take_highest(bytes, alignment_of(bytes), first, size_bytes()), bytes);
}

Block Arena::take_between(std::uint64_t bytes, std::uint64_t first, std::uint64_t end) {
  bytes = round_up(bytes, kCacheLineBytes);
  const std::uint64_t alignment = bytes % kHugePageBytes == 0 ? kHugePageBytes : alignment_of(bytes);
  return hold(free_.take_highest(bytes, alignment, first, end), bytes);
}

Block Arena::hold(std::optional<std::uint64_t> offset, std::uint64_t bytes) {
  if (!offset) return {};
  held_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, held_bytes_);
  return pages_.bytes().subspan(*offset, bytes);
}

std::uint64_t Arena::held_bytes(std::span<const std::byte> range) const {
  const std::uint64_t first = offset_of(range.data());
  std::uint64_t bytes = range.size();
  for (const auto& [start, end] : free_.gaps()) {
    bytes -= minus_or_zero(std::min(end, first + range.size()), std::max(start, first));
  }
  return bytes;
}

void Arena::release_free_pages() {
  for (const auto& [start, end] : free_.gaps()) pages_.release(start, end);
}

void Arena::release_pages(Block block) {
  pages_.release(offset_of(block.data()), offset_of(block.data()) + block.size());
}

void Arena::give_back(Block& block) {
  if (block.empty()) return;
  free_.give_back(offset_of(block.data()), block.size());
  held_bytes_ -= block.size();
  block = {};
}

}  // namespace headrace

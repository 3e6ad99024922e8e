// All of a store's memory, in one mapping of huge pages. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "base/free_ranges.h"
#include "io/huge_pages.h"

namespace headrace {

// Empty if there was no room.
using Block = std::span<std::byte>;

class Arena {
 public:
  explicit Arena(std::uint64_t bytes);

  // Blocks of more than `kLargestUnalignedBlock` suit direct I/O. Smaller ones start on a cache line.
  static constexpr std::uint64_t kLargestUnalignedBlock = 65536;
  Block take_low(std::uint64_t bytes);
  // From among the arena's last `zone_bytes`.
  Block take_high(std::uint64_t bytes, std::uint64_t zone_bytes);
  // The highest in [first, end). Whole huge pages start on one, so that they can be released.
  Block take_between(std::uint64_t bytes, std::uint64_t first, std::uint64_t end);
  // Empties `block`, which may be empty already.
  void give_back(Block& block);
  // Returns the memory of the gaps between blocks to the system.
  void release_free_pages();
  // The same for a block that is held. Its contents are lost.
  void release_pages(Block block);

  std::span<std::byte> bytes() const { return pages_.bytes(); }
  std::uint64_t size_bytes() const { return pages_.bytes().size(); }
  std::uint64_t offset_of(const std::byte* address) const { return address - pages_.bytes().data(); }
  std::uint64_t held_bytes() const { return held_bytes_; }
  // Those that lie in `range`, which is a part of the arena.
  std::uint64_t held_bytes(std::span<const std::byte> range) const;
  std::uint64_t peak_bytes() const { return peak_bytes_; }

 private:
  Block hold(std::optional<std::uint64_t> offset, std::uint64_t bytes);

  HugePages pages_;
  FreeRanges free_;
  std::uint64_t held_bytes_ = 0;
  std::uint64_t peak_bytes_ = 0;
};

}  // namespace headrace

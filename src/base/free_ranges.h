// Which parts of an address space are free. It serves memory and files alike, and is not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

namespace headrace {

class FreeRanges {
 public:
  explicit FreeRanges(std::uint64_t bytes);

  // These return the offset of what they took, or nothing if there is no such gap.
  std::optional<std::uint64_t> take_lowest(std::uint64_t bytes, std::uint64_t alignment);
  std::optional<std::uint64_t> take_highest(std::uint64_t bytes, std::uint64_t alignment, std::uint64_t least_offset,
                                            std::uint64_t end);

  void give_back(std::uint64_t offset, std::uint64_t bytes);

  using Gaps = std::map<std::uint64_t, std::uint64_t>;  // From start to end.
  const Gaps& gaps() const { return gaps_; }

 private:
  std::uint64_t cut(Gaps::iterator gap, std::uint64_t offset, std::uint64_t bytes);

  Gaps gaps_;
};

}  // namespace headrace

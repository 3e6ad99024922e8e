// The bytes of one budget, and who holds them. Not thread-safe.
//
//   low end:  residents, scratch and leases ...          ... reservations, the ring  :high end
#pragma once

#include <cstdint>
#include <string_view>

#include "io/arena.h"
#include "plan/budget.h"

namespace headrace::detail {

// One user's part of a budget.
struct Account {
  std::uint64_t held_bytes = 0;
  std::uint64_t peak_bytes = 0;
};

class MemoryBudget {
 public:
  // Throws BudgetError if that is too little, or the system refuses it.
  explicit MemoryBudget(std::uint64_t bytes);

  std::uint64_t bytes() const { return bytes_; }
  // Of no more than the machine has.
  const BudgetSplit& split() const { return split_; }
  const Arena& arena() const { return arena_; }

  // Where the ring begins in the arena.
  std::uint64_t ring_start() const { return arena_.size_bytes() - split_.ring_bytes; }

  // These return an empty block if there is no gap.
  Block take_low(Account& account, std::uint64_t bytes);
  Block take_from_ring(Account& account, std::uint64_t bytes);
  // As near below the ring as can be, and from `floor` on.
  Block take_below_ring(Account& account, std::uint64_t bytes, std::uint64_t floor);
  // Empties `block`, which may be empty already.
  void give_back(Account& account, Block& block);
  void release_free_pages() { arena_.release_free_pages(); }
  void release_pages(Block block) { arena_.release_pages(block); }

  // Throws the BudgetError for an operation on `weight` that found no room, and would in a budget of `needed_bytes`.
  [[noreturn]] void refuse(std::string_view weight, std::uint64_t needed_bytes) const;

 private:
  const std::uint64_t bytes_;
  const BudgetSplit split_;
  Arena arena_;
};

}  // namespace headrace::detail

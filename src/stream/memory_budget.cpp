#include "stream/memory_budget.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace::detail {
namespace {

std::uint64_t checked(std::uint64_t bytes) {
  if (bytes < kLeastBudget) throw_budget_error(bytes, "", kLeastBudget);
  return bytes;
}

std::uint64_t machine_bytes() { return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)); }

Block charge(Account& account, Block block) {
  account.held_bytes += block.size();
  account.peak_bytes = std::max(account.peak_bytes, account.held_bytes);
  return block;
}

}  // namespace

MemoryBudget::MemoryBudget(std::uint64_t bytes)
    : bytes_(checked(bytes)), split_(std::min(bytes, machine_bytes())), arena_(split_.budget_bytes) {}

Block MemoryBudget::take_low(Account& account, std::uint64_t bytes) { return charge(account, arena_.take_low(bytes)); }

Block MemoryBudget::take_from_ring(Account& account, std::uint64_t bytes) {
  return charge(account, arena_.take_high(bytes, split_.ring_bytes));
}

Block MemoryBudget::take_below_ring(Account& account, std::uint64_t bytes, std::uint64_t floor) {
  return charge(account, arena_.take_between(bytes, floor, ring_start()));
}

void MemoryBudget::give_back(Account& account, Block& block) {
  account.held_bytes -= block.size();
  arena_.give_back(block);
}

void MemoryBudget::refuse(std::string_view weight, std::uint64_t needed_bytes) const {
  if (needed_bytes > bytes_) throw_budget_error(bytes_, weight, needed_bytes);
  throw BudgetError(fmt::format(
      "There is no room for {}: leases that are still alive hold {} of the budget of {}. Release them, or use a budget "
      "of {}.",
      in_quotes(weight), format_size(arena_.held_bytes()), format_size(bytes_),
      format_size_rounded_up(bytes_ + needed_bytes)));
}

}  // namespace headrace::detail

// The arithmetic that a plan and a store share: panels, their slots, and which of them stay.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "headrace/residency.h"
#include "io/arena.h"

namespace headrace {

inline constexpr std::uint64_t kLeastBudget = 64 * kKiB;
// Reads up to this size pass through a buffer on the stack, so their slots need no padding.
inline constexpr std::uint64_t kLargestBouncedRead = Arena::kLargestUnalignedBlock;

// The memory that reading `bytes` from any offset needs.
std::uint64_t slot_bytes(std::uint64_t bytes);

struct BudgetSplit {
  explicit BudgetSplit(std::uint64_t budget);

  // A panel is the unit of streaming: as many whole rows as fit in panel_bytes, and at least one.
  std::int64_t panel_rows(std::uint64_t row_bytes) const;
  // What a resident panel is charged.
  std::uint64_t cost(std::uint64_t bytes) const;
  // What residents may cost when nothing streams, and when something does.
  std::uint64_t room_for_all(std::uint64_t whole_bytes) const;
  std::uint64_t room_for_some(std::uint64_t whole_bytes) const { return minus_or_zero(resident_bytes, whole_bytes); }

  std::uint64_t budget_bytes;
  std::uint64_t panel_bytes;
  std::uint64_t scratch_bytes;
  std::uint64_t resident_bytes;
  std::uint64_t ring_bytes;
  std::uint64_t slot_alignment = 0;  // Set where slots are only aligned, and have no padding for direct reads.
};

// Where the panel ends that begins at `row`, among a weight's rows up to `end_row` that lie in `format`. Experts
// share no panel, so that only those that are routed to are read.
std::int64_t end_of_panel(const BudgetSplit& split, const WeightLayout& layout, StorageFormat format, std::int64_t row,
                          std::int64_t end_row);

// Such as a norm's weight or a bias.
bool is_small_vector(const WeightLayout& layout);

// The format in which a weight that is read from a file lies in memory. Small vectors are widened to the compute dtype
// as they are read, so that operations can use them as they lie.
StorageFormat format_in_memory(const WeightLayout& layout);

// The memory that an operation on this weight needs for it: none unless it is used whole. One of three dimensions or
// more is a convolution's, which takes no more than a tile of this budget at once.
std::uint64_t whole_bytes(const WeightLayout& layout, std::uint64_t budget_bytes = 0);

// The least budget in which `leased_bytes` fit beside one panel of a weight with such rows.
std::uint64_t budget_needed(std::uint64_t leased_bytes, std::uint64_t row_bytes);

// `weight` may be empty.
[[noreturn]] void throw_budget_error(std::uint64_t budget_bytes, std::string_view weight, std::uint64_t needed_bytes);

// How often a panel is used. Each step up halves it, or two steps for an expert, and the lower is kept first.
using Coldness = std::uint8_t;
inline constexpr Coldness kUnused = 6;
// Reading single rows is so cheap that such a table stays only if everything does.
inline constexpr Coldness kOnlyLookedUp = 7;

Coldness expected_coldness(WeightUse use);
// `usual_uses` is how often the typical byte that was used was used, in the same time.
Coldness observed_coldness(WeightUse use, std::uint64_t panel_bytes, std::uint64_t uses, double usual_uses);

struct Candidate {
  std::uint64_t bytes = 0;
  std::uint64_t number = 0;  // Counts panels in the order in which their weights were declared.
  Coldness coldness = 0;
  int model_rank = 0;  // Among the models that share the budget. The lower is kept first.
};

// Which panels stay. They are spread evenly over the order, so that reading and computing overlap all the way round.
// If only the first model is in use and it fits, no room is left for a ring.
std::vector<bool> choose_residents(std::span<const Candidate> panels, const BudgetSplit& split,
                                   std::uint64_t whole_bytes, bool only_first_is_in_use = true);

}  // namespace headrace

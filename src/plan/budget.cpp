#include "plan/budget.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <tuple>

#include "headrace/error.h"
#include "headrace/file_system.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/tiles.h"
#include "headrace/kernels.h"
#include "headrace/text.h"
#include "plan/catalog.h"

namespace headrace {
namespace {

// Larger reads are no faster, and a ring of more than a dozen such panels hides no more.
constexpr std::uint64_t kLargestPanel = 4 * kMiB;
constexpr std::uint64_t kPanelsPerBudget = 32;
constexpr std::uint64_t kOwnBytesPerShared = 32;
constexpr std::uint64_t kMostPadding = 2 * kDirectAlignment;

}  // namespace

std::uint64_t slot_bytes(std::uint64_t bytes) {
  if (bytes <= kLargestBouncedRead) return round_up(bytes, kCacheLineBytes);
  return round_up(bytes, kDirectAlignment) + kDirectAlignment;
}

BudgetSplit::BudgetSplit(std::uint64_t budget)
    : budget_bytes(budget),
      panel_bytes(std::min(std::bit_floor(budget) / kPanelsPerBudget, kLargestPanel)),
      scratch_bytes(2 * panel_bytes) {
  const std::uint64_t step = panel_bytes * kPanelsPerBudget;
  // Residents get half of a budget that is a power of two. A larger budget must never keep fewer bytes, although panels
  // double at the next power and then fill their room less exactly. So in between residents get a little under half of
  // the extra bytes, which leaves them three panels short of the next power's half. Once panels have their largest
  // size, the ring stops growing and residents get every further byte.
  resident_bytes = step / 2 + (panel_bytes == kLargestPanel ? budget - step : (budget - step) / 32 * 13);
  ring_bytes = budget - resident_bytes - scratch_bytes;
}

std::int64_t BudgetSplit::panel_rows(std::uint64_t row_bytes) const {
  return static_cast<std::int64_t>(std::max<std::uint64_t>(1, panel_bytes / row_bytes));
}

std::uint64_t BudgetSplit::cost(std::uint64_t bytes) const {
  if (slot_alignment > 0) return round_up(bytes, slot_alignment);
  // Small panels are charged for the padding that they would have under a larger budget, for the same reason.
  return panel_bytes > kLargestBouncedRead ? slot_bytes(bytes) : slot_bytes(bytes) + bytes / 8;
}

std::uint64_t BudgetSplit::room_for_all(std::uint64_t whole_bytes) const {
  return minus_or_zero(budget_bytes, whole_bytes + std::min(budget_bytes / 16, 2 * kLargestPanel));
}

std::int64_t end_of_panel(const BudgetSplit& split, const WeightLayout& layout, StorageFormat format, std::int64_t row,
                          std::int64_t end_row) {
  const std::int64_t columns = row_length(layout.format, layout.shape);
  if (layout.use == WeightUse::kRouted && is_stack(layout)) {
    const std::int64_t expert_rows = element_count(layout.shape) / columns / layout.shape[0];
    end_row = std::min(end_row, (row / expert_rows + 1) * expert_rows);
  }
  const std::int64_t step = encoding_of(format).row_step();
  const std::uint64_t row_bytes = stored_row_bytes(format, columns);
  // Each panel repeats the bytes that all rows share, so where those are many it takes up to a quarter of the ring.
  const std::uint64_t shared_bytes = encoding_of(format).shared_bytes(columns);
  const std::uint64_t own_bytes =
      std::min(kOwnBytesPerShared * shared_bytes, minus_or_zero(split.ring_bytes / 4, shared_bytes));
  const std::int64_t rows = std::max(split.panel_rows(row_bytes), static_cast<std::int64_t>(own_bytes / row_bytes));
  return row + std::min(end_row - row, std::max(step, rows / step * step));
}

bool is_small_vector(const WeightLayout& layout) {
  return layout.use == WeightUse::kWhole && layout.shape.size() == 1 && whole_bytes(layout) <= kLargestBouncedRead;
}

StorageFormat format_in_memory(const WeightLayout& layout) {
  const StorageFormat wide{layout.compute_dtype};
  const bool can_widen =
      is_plain(layout.format) && can_cast(layout.format.dtype, wide.dtype) && holds_exactly(wide.dtype, layout.format);
  return is_small_vector(layout) && can_widen ? wide : layout.format;
}

std::uint64_t whole_bytes(const WeightLayout& layout, std::uint64_t budget_bytes) {
  const std::uint64_t bytes = layout.use == WeightUse::kWhole ? stored_bytes({layout.compute_dtype}, layout.shape) : 0;
  return layout.shape.size() < 3 ? bytes : std::min(bytes, internal::tile_bytes(budget_bytes));
}

std::uint64_t budget_needed(std::uint64_t leased_bytes, std::uint64_t row_bytes) {
  const std::uint64_t fixed = leased_bytes + 2 * kMostPadding;
  const std::uint64_t panel = std::min(divide_up(fixed, kPanelsPerBudget - 1), kLargestPanel);
  return std::max(kLeastBudget, fixed + std::max(panel, row_bytes));
}

void throw_budget_error(std::uint64_t budget_bytes, std::string_view weight, std::uint64_t needed_bytes) {
  throw BudgetError(fmt::format("A budget of {} is too small{}. The smallest budget that would do is {} ({} bytes).",
                                format_size(budget_bytes), weight.empty() ? "" : " for " + in_quotes(weight),
                                format_size_rounded_up(needed_bytes), needed_bytes));
}

Coldness expected_coldness(WeightUse use) {
  if (use == WeightUse::kLookup) return kOnlyLookedUp;
  return use == WeightUse::kRouted ? 2 : 0;
}

Coldness observed_coldness(WeightUse use, std::uint64_t panel_bytes, std::uint64_t uses, double usual_uses) {
  if (uses == 0) return use == WeightUse::kLookup ? kOnlyLookedUp : kUnused;
  // A bias is used half as often as its matrix in training, but saves a whole request for very little memory.
  if (use == WeightUse::kWhole && panel_bytes <= kLargestBouncedRead) return 0;
  if (use == WeightUse::kRouted) {
    // Experts differ by less, and none is used more than the weights that every token needs.
    const double steps = std::floor(2 * std::log2(usual_uses / static_cast<double>(uses)));
    return static_cast<Coldness>(std::clamp<double>(2 + steps, 1, kUnused - 1));
  }
  const auto ratio = static_cast<std::uint64_t>(usual_uses / static_cast<double>(uses));
  return static_cast<Coldness>(std::min<std::uint64_t>(std::bit_width(ratio / 2), kUnused - 1));
}

std::vector<bool> choose_residents(std::span<const Candidate> panels, const BudgetSplit& split,
                                   std::uint64_t whole_bytes, bool only_first_is_in_use) {
  const auto is_idle = [&](const Candidate& panel) { return only_first_is_in_use && panel.model_rank > 0; };
  std::uint64_t all_cost = 0;
  std::uint64_t in_use_cost = 0;
  for (const Candidate& panel : panels) {
    all_cost += split.cost(panel.bytes);
    if (panel.coldness != kOnlyLookedUp && !is_idle(panel)) in_use_cost += split.cost(panel.bytes);
  }
  std::vector<bool> resident(panels.size(), all_cost <= split.room_for_all(whole_bytes));
  if (all_cost <= split.room_for_all(whole_bytes)) return resident;
  const bool needs_ring = in_use_cost > split.room_for_all(whole_bytes);
  const std::uint64_t room = needs_ring ? split.room_for_some(whole_bytes) : split.room_for_all(whole_bytes);

  // Multiples of the golden ratio: any number of the lowest are spread evenly. Tiny panels cost a request each.
  const auto rank = [&](std::size_t index) {
    const Candidate& panel = panels[index];
    const bool tiny = panel.bytes <= std::min(split.panel_bytes / 4, kLargestBouncedRead);
    // A model's place counts first, but what is not used stays behind all that is, in any model that may be in use.
    const bool is_last = panel.coldness == kOnlyLookedUp || (panel.coldness == kUnused && !only_first_is_in_use);
    return std::tuple(is_last ? panel.coldness : 0, panel.model_rank, panel.coldness, !tiny,
                      panel.number * 0x9E3779B97F4A7C15U, index);
  };
  std::vector<std::size_t> order(panels.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) { return rank(a) < rank(b); });
  std::uint64_t cost = 0;
  for (const std::size_t index : order) {
    cost += split.cost(panels[index].bytes);
    // An idle model keeps no more than it could while it streams, so that its residents stay when its turn comes.
    if (cost > (is_idle(panels[index]) ? split.room_for_some(whole_bytes) : room)) break;
    if (panels[index].coldness == kOnlyLookedUp) break;
    resident[index] = true;
  }
  return resident;
}

}  // namespace headrace

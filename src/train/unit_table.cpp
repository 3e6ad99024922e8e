#include "train/unit_table.h"

#include <algorithm>
#include <utility>

namespace headrace::detail {

bool UnitTable::is_held(std::size_t number) const {
  const Entry& entry = entries_.at(number);
  return entry.is_arriving ? !entry.is_unwanted : entry.is_here;
}

bool UnitTable::awaits_unwanted() const { return std::ranges::any_of(entries_, &Entry::is_unwanted); }

bool UnitTable::end_arrival(std::size_t number) {
  entries_.at(number).is_arriving = false;
  return !std::exchange(entries_[number].is_unwanted, false);
}

void UnitTable::release_all_but(std::span<const std::size_t> kept) {
  for (std::size_t number = 0; number < entries_.size(); ++number) {
    Entry& entry = entries_[number];
    if (!entry.is_here && !entry.is_arriving) continue;
    const bool is_kept = std::ranges::find(kept, number) != kept.end();
    entry.is_unwanted = entry.is_arriving && !is_kept;
    if (!is_kept && !entry.is_arriving) drop(number);
  }
}

void UnitTable::drop(std::size_t number) {
  entries_[number].is_here = false;
  if (const auto unit = find(number)) unit->release();
}

}  // namespace headrace::detail

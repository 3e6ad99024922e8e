#include "plan/lookahead.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "plan/budget.h"

namespace headrace {
namespace {

constexpr int kMostUsesAhead = 64;
constexpr int kMostSettledUsesAhead = 512;
// Bounds the search for an expert that has been used already, in a program that uses nothing but experts.
constexpr std::size_t kMostUsedExperts = 1024;

// No learned order can foresee an expert, since the data chooses it.
bool is_routed(const CatalogEntry& weight) { return weight.layout.use == WeightUse::kRouted; }

}  // namespace

void Lookahead::observe(const RowRange& use, UseKind kind, bool may_need_reads) {
  const CatalogEntry& weight = *use.weight;
  age_ = catalog_.age_of(weight).value_or(age_);
  if (is_routed(weight)) return follow_expert(use, kind);
  chosen_.clear();
  used_experts_.clear();
  if (!may_need_reads) return;
  order_.observe({weight.id, use.first_row, use.end_row});
  if (is_small_vector(weight.layout)) return;
  // A copy that ended inside a row goes on with that row.
  if (next_guess_ && next_guess_->weight == weight.id && std::abs(next_guess_->first_row - use.first_row) <= 1) {
    bytes_guessed_right_ += (use.end_row - use.first_row) * stored_row_bytes(weight.layout.format, weight.columns);
  } else if (!last_large_ || last_large_->weight != weight.id) {
    bytes_guessed_right_ = 0;
  }
  next_guess_.reset();
  last_kind_ = kind;
  last_large_ = order_.recent().last;
}

// Once one of an expert's weights is multiplied, the others will be.
void Lookahead::follow_expert(const RowRange& use, UseKind kind) {
  for (RowRange& rows : chosen_) {
    if (overlap(rows, use) && use.first_row <= rows.first_row) rows.first_row = use.end_row;
  }
  std::erase_if(chosen_, [](const RowRange& rows) { return rows.first_row >= rows.end_row; });
  if (kind != UseKind::kProduct) return;
  if (used_experts_.size() == kMostUsedExperts) used_experts_.clear();
  used_experts_.push_back(use);
  for (const RowRange& rows : catalog_.rest_of_expert(use, age_)) {
    // A backward pass has been there already.
    if (std::ranges::none_of(used_experts_, [&](const RowRange& used) { return overlap(used, rows); })) choose(rows);
  }
}

void Lookahead::choose(const RowRange& rows) {
  if (std::ranges::find(chosen_, rows) == chosen_.end()) chosen_.push_back(rows);
}

void Lookahead::forget(const CatalogEntry& entry) {
  const auto is_of_entry = [&](const RowRange& rows) { return rows.weight == &entry; };
  std::erase_if(chosen_, is_of_entry);
  std::erase_if(used_experts_, is_of_entry);
}

std::optional<Use> Lookahead::next_declared(const Use& after,
                                            const std::function<bool(const CatalogEntry&)>& is_settled) const {
  // Whoever reads a weight in parts, such as a save, goes on with the rest.
  const CatalogEntry* const last = catalog_.find(after.weight, age_);
  if (last != nullptr && after.end_row < last->rows) return Use{after.weight, after.end_row, last->rows};
  for (std::size_t step = 1; step <= catalog_.size(); ++step) {
    const CatalogEntry* const weight = catalog_.find((after.weight + step) % catalog_.size(), age_);
    if (weight == nullptr || is_routed(*weight) || weight->layout.use == WeightUse::kLookup) continue;
    if (!is_small_vector(weight->layout) && !is_settled(*weight)) return Use{weight->id, 0, weight->rows};
  }
  return std::nullopt;
}

void Lookahead::foresee(const std::function<bool(const CatalogEntry&)>& is_settled,
                        const std::function<bool(const RowRange&)>& expect) {
  RecentUses recent = order_.recent();
  std::optional<Use> large = last_large_;
  next_guess_.reset();
  for (int ahead = 0, settled = 0; large && ahead < kMostUsesAhead && settled < kMostSettledUsesAhead;) {
    const auto next = order_.has_seen_past(recent.last) ? order_.predict(recent) : next_declared(*large, is_settled);
    if (!next) return;
    recent = recent.then(*next);
    CatalogEntry* const weight = catalog_.find(next->weight, age_);
    ++(weight != nullptr && is_settled(*weight) ? settled : ahead);
    if (weight == nullptr || !is_small_vector(weight->layout)) {
      large = next;
      if (!next_guess_) next_guess_ = next;
    }
    const bool exists = weight != nullptr && next->first_row < std::min(next->end_row, weight->rows);
    if (exists && !expect({weight, next->first_row, std::min(next->end_row, weight->rows)})) return;
    if (recent == order_.recent()) return;
  }
}

std::uint64_t Lookahead::reach_bytes() const {
  // Copies must earn their read-ahead, so wrong guesses add at most half to the bytes that they read.
  return last_kind_ == UseKind::kCopy ? bytes_guessed_right_ / 2 : std::numeric_limits<std::uint64_t>::max();
}

}  // namespace headrace

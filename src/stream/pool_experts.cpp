// Reading ahead for experts. No learned order can foresee them, but once one is chosen all its weights will be used.
#include <algorithm>

#include "stream/pool.h"

namespace headrace::detail {
namespace {

bool is_stack(const WeightLayout& layout) { return layout.shape.size() == 3; }

// The start of the names of an expert's weights: "experts.3." for one that is a module, and "experts." for stacks.
std::string_view family_of(const WeightLayout& layout) {
  const std::string_view name = layout.name;
  constexpr std::string_view kExperts = "experts.";
  const std::size_t at = name.rfind(kExperts);
  if (at == std::string_view::npos) return {};
  const std::size_t end = is_stack(layout) ? name.rfind('.') : name.find('.', at + kExperts.size());
  return end == std::string_view::npos ? std::string_view() : name.substr(0, end + 1);
}

}  // namespace

void Pool::announce(WeightState& weight, std::int64_t first_row, std::int64_t end_row) {
  const Lock lock(mutex_);
  note_chosen(weight, first_row, end_row);
  prefetch();
}

void Pool::note_chosen(WeightState& weight, std::int64_t first_row, std::int64_t end_row) {
  for (std::size_t i = weight.panel_of(first_row); i <= weight.panel_of(end_row - 1); ++i) {
    Panel& panel = weight.panels[i];
    if (!panel.is_settled() && !std::exchange(panel.chosen, true)) chosen_.push_back(&panel);
  }
}

void Pool::forget_chosen() {
  for (Panel* panel : chosen_) panel->chosen = false;
  chosen_.clear();
}

void Pool::follow_expert(const Walk& walk, bool is_product) {
  WeightState& weight = walk.weight;
  if (weight.layout.use != WeightUse::kRouted) {
    ++dense_walks_;
    return forget_chosen();
  }
  for (std::size_t i = walk.next; i < walk.end; ++i) {
    weight.panels[i].chosen = false;
    weight.panels[i].last_routed = dense_walks_;
  }
  std::erase_if(chosen_, [](const Panel* panel) { return !panel->chosen; });
  if (!is_product) return;  // Such as a save, which takes one whole stack after another.

  const std::string_view family = family_of(weight.layout);
  const std::int64_t entries = is_stack(weight.layout) ? weight.layout.shape[0] : 1;
  const std::int64_t entry = weight.panels[walk.next].first_row / (weight.rows / entries);
  for (std::size_t place = weight.place.value() + 1; !family.empty() && place < places_.size(); ++place) {
    WeightState* const next = places_[place].weight;
    if (next == nullptr || !next->layout.name.starts_with(family)) return;
    const bool is_alike = is_stack(next->layout) ? next->layout.shape[0] == entries : !is_stack(weight.layout);
    if (next->layout.use != WeightUse::kRouted || next->rows == 0 || !is_alike) continue;
    const std::int64_t rows = next->rows / entries;
    // A backward pass has been there already.
    if (next->panels[next->panel_of(entry * rows)].last_routed != dense_walks_)
      note_chosen(*next, entry * rows, (entry + 1) * rows);
  }
}

}  // namespace headrace::detail

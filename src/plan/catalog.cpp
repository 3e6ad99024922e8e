#include "plan/catalog.h"

#include <algorithm>
#include <charconv>

#include "headrace/internal/encoding.h"

namespace headrace {
namespace {

// The number in "3" or "expert_3".
std::optional<std::int64_t> number_in(std::string_view part) {
  const std::string_view digits = part.substr(part.find_last_not_of("0123456789") + 1);
  std::uint16_t number = 0;
  const bool has_one = std::from_chars(digits.data(), digits.data() + digits.size(), number).ec == std::errc();
  return has_one ? std::optional<std::int64_t>(number) : std::nullopt;
}

}  // namespace

std::optional<ExpertName> parse_expert_name(std::string_view name, bool of_stack) {
  constexpr std::string_view kExperts = "experts.";
  const std::size_t at = name.rfind(kExperts);
  if (at == std::string_view::npos) return std::nullopt;
  const std::size_t start = at + kExperts.size();
  const std::size_t end = of_stack ? name.rfind('.') : name.find('.', start);
  return ExpertName{name.substr(0, at), name.substr(0, end == std::string_view::npos ? 0 : end + 1),
                    of_stack ? std::nullopt : number_in(name.substr(start, end - start))};
}

CatalogEntry::CatalogEntry(WeightLayout description)
    : layout(std::move(description)),
      columns(row_length(layout.format, layout.shape)),
      rows(columns == 0 ? 0 : element_count(layout.shape) / columns) {}

WeightId Catalog::declare(const std::string& name, std::size_t panels) {
  if (const auto known = ids_.find(name); known != ids_.end()) return known->second;
  places_.push_back({name, panels_});
  panels_ += panels;
  if (!name.empty()) ids_.emplace(places_.back().name, places_.size() - 1);
  return places_.size() - 1;
}

void Catalog::add(CatalogEntry& entry) {
  places_[entry.id].versions.push_back(&entry);
  routed_weights_ += entry.layout.use == WeightUse::kRouted ? 1 : 0;
}

void Catalog::remove(const CatalogEntry& entry) {
  const bool was_there = entry.id < size() && std::erase(places_[entry.id].versions, &entry) > 0;
  routed_weights_ -= was_there && entry.layout.use == WeightUse::kRouted ? 1 : 0;
}

CatalogEntry* Catalog::find(WeightId id, std::size_t age) const {
  const auto& versions = places_[id].versions;
  return versions.empty() ? nullptr : versions[versions.size() - 1 - std::min(age, versions.size() - 1)];
}

std::optional<std::size_t> Catalog::age_of(const CatalogEntry& entry) const {
  const auto& versions = places_[entry.id].versions;
  if (versions.size() < 2) return std::nullopt;
  return std::find(versions.rbegin(), versions.rend(), &entry) - versions.rbegin();
}

std::vector<RowRange> Catalog::rest_of_expert(const RowRange& used, std::size_t age) const {
  const CatalogEntry& weight = *used.weight;
  const std::string_view family =
      parse_expert_name(weight.layout.name, is_stack(weight.layout)).value_or(ExpertName{}).family;
  const std::int64_t experts = is_stack(weight.layout) ? weight.layout.shape[0] : 1;
  const std::int64_t expert = used.first_row * experts / weight.rows;
  std::vector<RowRange> rest;
  for (WeightId id = weight.id + 1; !family.empty() && id < size() && name(id).starts_with(family); ++id) {
    CatalogEntry* const next = find(id, age);
    if (next == nullptr || next->layout.use != WeightUse::kRouted || next->rows == 0) continue;
    if (is_stack(next->layout) ? next->layout.shape[0] != experts : is_stack(weight.layout)) continue;
    const std::int64_t rows = next->rows / experts;
    rest.push_back({next, expert * rows, (expert + 1) * rows});
  }
  return rest;
}

}  // namespace headrace

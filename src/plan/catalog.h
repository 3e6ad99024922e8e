// The weights of one model, by id and in the order in which they were declared. Not thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "headrace/residency.h"

namespace headrace {

// A place in the declared order. It outlasts its weight, so that an edited one takes over what was learned.
using WeightId = std::size_t;

// What the policies know of a weight. The host's and the device's weights derive from it.
struct CatalogEntry {
  explicit CatalogEntry(WeightLayout description);

  const WeightLayout layout;
  const std::int64_t columns;
  const std::int64_t rows;
  WeightId id = 0;
};

struct RowRange {
  CatalogEntry* weight = nullptr;
  std::int64_t first_row = 0;
  std::int64_t end_row = 0;

  friend bool operator==(const RowRange&, const RowRange&) = default;
};

inline bool is_stack(const WeightLayout& layout) { return layout.shape.size() == 3; }

// An expert's weight has a name such as "layers.0.mlp.experts.3.w1".
struct ExpertName {
  std::string_view module;  // "layers.0.mlp.", which holds the router too.
  // The start of the names of the expert's weights: up to "3.", or for a stack up to its last dot.
  std::string_view family;
  std::optional<std::int64_t> number;  // Empty for a stack of experts, or if the name has none.
};
std::optional<ExpertName> parse_expert_name(std::string_view name, bool of_stack);

// An id has several versions while an edited weight and a copy of its original are both alive.
class Catalog {
 public:
  // The id of a name, which is new if the name is empty or has not been declared. A new id takes `panels` numbers.
  WeightId declare(const std::string& name, std::size_t panels);
  // The entry has a declared id, and becomes its newest version. It must stay in place until it is removed.
  void add(CatalogEntry& entry);
  // Does nothing for an entry that was not added.
  void remove(const CatalogEntry& entry);

  std::size_t size() const { return places_.size(); }
  // It lives as long as the catalog.
  std::string_view name(WeightId id) const { return places_[id].name; }
  // Panels are numbered through all the weights. This is the number of the id's first.
  std::uint64_t first_panel(WeightId id) const { return places_[id].first_panel; }
  // The newest is last.
  std::span<CatalogEntry* const> versions(WeightId id) const { return places_[id].versions; }
  // The version that has `age` newer ones, or else the oldest. Null if there is none.
  CatalogEntry* find(WeightId id, std::size_t age = 0) const;
  // Empty if the entry is the only version.
  std::optional<std::size_t> age_of(const CatalogEntry& entry) const;
  bool has_experts() const { return routed_weights_ > 0; }

  // For rows of a routed weight: the same expert's rows in the weights that were declared after it.
  std::vector<RowRange> rest_of_expert(const RowRange& used, std::size_t age) const;

 private:
  struct Place {
    std::string name;
    std::uint64_t first_panel = 0;
    std::vector<CatalogEntry*> versions;
  };

  std::deque<Place> places_;
  std::unordered_map<std::string_view, WeightId> ids_;
  std::uint64_t panels_ = 0;
  int routed_weights_ = 0;
};

}  // namespace headrace

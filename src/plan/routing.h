// Guesses which experts a mixture will use, from its routers' scores. It reads nothing. Not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "plan/catalog.h"

namespace headrace {

// Learns how far down a router's ranking an expert is still used more often than not. So it needs to know neither how
// many experts a token takes nor how they are chosen, and where scores tell nothing it guesses nothing.
class ExpertGuess {
 public:
  explicit ExpertGuess(std::int64_t experts) : offsets_(experts), ranks_(experts, experts), hit_rates_(experts) {}

  // Takes rows of `stride` scores, which begin with the experts'.
  void rank(std::span<const float> scores, std::int64_t stride);
  bool expects(std::int64_t expert) const;
  // Says which experts were used after the last `rank`.
  void learn(const std::vector<bool>& used);

 private:
  struct HitRate {
    float value = 0;
    int samples = 0;
  };

  // Some routers add a bias to their scores before they choose. These come to stand for it.
  std::vector<float> offsets_;
  std::vector<std::int64_t> ranks_;  // Each expert's best, in any row.
  std::vector<HitRate> hit_rates_;   // By rank.
  float offset_step_ = 0;            // Zero unless there was one row, since only then is it clear what it chose.
  bool is_ranked_ = false;
};

// A layer's input changes little on its way to the next, so the next layer's router already names most of its experts.
class Routing {
 public:
  explicit Routing(const Catalog& catalog) : catalog_(catalog) {}

  // Empty unless the weight is a router. Else the router that follows it, which may be null.
  std::optional<CatalogEntry*> router_after(const CatalogEntry& weight);
  // Takes a router's scores, and those of the one after it for the same input, if there is one. Returns the rows that
  // are expected in both layers, in the order of their use.
  std::vector<RowRange> guess(const CatalogEntry& router, std::span<const float> scores,
                              std::span<const float> next_scores, std::int64_t rows);
  // Call it for every use of a routed weight.
  void note_use(const RowRange& use);

 private:
  struct Member {
    WeightId weight;
    std::optional<std::int64_t> expert;  // Empty for a stack of them all.
  };
  struct Mixture {
    WeightId router;
    std::int64_t experts;
    std::vector<Member> members;
    ExpertGuess own{experts};
    ExpertGuess early{experts};
    std::vector<bool> used = std::vector<bool>(experts);
  };

  void find_mixtures();
  void list_rows(const Mixture& mixture, const ExpertGuess& guess, std::vector<RowRange>& rows) const;

  const Catalog& catalog_;
  std::size_t searched_ = 0;  // The size of the catalog when they were found.
  std::vector<Mixture> mixtures_;
  std::map<WeightId, std::size_t> by_router_;
  std::optional<std::size_t> current_;
};

}  // namespace headrace

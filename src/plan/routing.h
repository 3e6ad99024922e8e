// Guesses which experts a mixture will use, from its routers' scores. It reads nothing. Not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "plan/catalog.h"

namespace headrace {

// Learns how often the expert at each place of a router's ranking is used. So it needs to know neither how many experts
// a token takes nor how they are chosen, and where the scores tell nothing it finds that out.
class ExpertGuess {
 public:
  explicit ExpertGuess(std::int64_t experts) : offsets_(experts), ranks_(experts, experts), hit_rates_(experts) {}

  // Takes rows of `stride` scores, which begin with the experts'.
  void rank(std::span<const float> scores, std::int64_t stride);
  float chance(std::int64_t expert) const;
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

struct ExpectedRows {
  std::vector<RowRange> likely;      // In the order of their use.
  std::vector<RowRange> long_shots;  // Worth reading only if the disk has nothing else to do.
};

// A layer's input changes little on its way to the next, so the next layer's router already names most of its experts.
class Routing {
 public:
  explicit Routing(const Catalog& catalog) : catalog_(catalog) {}

  // Empty unless the weight is a router. Else the router that follows it, which may be null.
  std::optional<CatalogEntry*> router_after(const CatalogEntry& weight);
  // Takes a router's scores, and those of the one after it for the same input, if there is one. Returns what is
  // expected in both layers.
  ExpectedRows guess(const CatalogEntry& router, std::span<const float> scores, std::span<const float> next_scores,
                     std::int64_t rows);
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
  void list_rows(const Mixture& mixture, const ExpertGuess& guess, ExpectedRows& expected) const;

  const Catalog& catalog_;
  std::size_t searched_ = 0;  // The size of the catalog when they were found.
  std::vector<Mixture> mixtures_;
  std::map<WeightId, std::size_t> by_router_;
  std::optional<std::size_t> current_;
  std::vector<float> first_scores_;  // The first router's for the last token, which are all that hints at the next.
};

}  // namespace headrace

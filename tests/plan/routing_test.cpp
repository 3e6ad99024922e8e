// Finding routers, and guessing experts from their scores.
#include "plan/routing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>
#include <set>

namespace headrace {
namespace {

constexpr int kExperts = 16;
using Experts = std::set<std::int64_t>;

// Two layers, each of which takes two experts.
struct Mixture {
  explicit Mixture(bool is_stacked, const std::string& router_name = "gate.weight") {
    for (int layer = 0; layer < 2; ++layer) {
      const std::string module = "layers." + std::to_string(layer) + ".mlp.";
      add(module + "shared_expert.gate_proj.weight", {kExperts, 8}, WeightUse::kProduct);
      if (is_stacked) experts[layer].push_back(add(module + "experts.up", {kExperts, 4, 8}, WeightUse::kRouted));
      for (int expert = 0; !is_stacked && expert < kExperts; ++expert) {
        experts[layer].push_back(
            add(module + "experts." + std::to_string(expert) + ".up.weight", {4, 8}, WeightUse::kRouted));
      }
      routers[layer] = add(module + router_name, {kExperts, 8}, WeightUse::kProduct);
    }
  }
  CatalogEntry* add(const std::string& name, const Shape& shape, WeightUse use) {
    CatalogEntry& entry = entries.emplace_back(WeightLayout{name, shape, {}, use});
    entry.id = catalog.declare(name, 1);
    catalog.add(entry);
    return &entry;
  }
  RowRange rows_of(int layer, std::int64_t expert) const {
    const auto& own = experts[layer];
    const std::int64_t rows = own[0]->rows;
    if (own.size() > 1) return {own[expert], 0, rows};
    return {own[0], rows / kExperts * expert, rows / kExperts * (expert + 1)};
  }
  std::vector<float> scores(float spread = 1) {
    std::vector<float> values(kExperts);
    for (float& value : values) value = std::normal_distribution<float>(0, spread)(random);
    return values;
  }

  // Returns how many of the second layer's experts were called likely a layer ahead, and how many of those were used.
  std::pair<int, int> token(float noise, const std::vector<float>& bias = std::vector<float>(kExperts)) {
    const std::vector<float> own[2] = {scores(), scores()};
    std::vector<float> early = scores(noise);
    for (int i = 0; i < kExperts; ++i) early[i] += own[1][i];
    std::vector<RowRange> ahead;
    int right = 0;
    for (int layer = 0; layer < 2; ++layer) {
      EXPECT_EQ(routing.router_after(*routers[layer]), layer == 0 ? routers[1] : nullptr);
      const ExpectedRows expected =
          routing.guess(*routers[layer], own[layer], layer == 0 ? early : std::span<float>(), 1);
      for (int expert = 0; layer == 0 && expert < kExperts; ++expert) {
        if (std::ranges::count(expected.likely, rows_of(1, expert)) > 0) ahead.push_back(rows_of(1, expert));
      }
      std::vector<std::pair<float, int>> order(kExperts);
      for (int i = 0; i < kExperts; ++i) order[i] = {-own[layer][i] - bias[i], i};
      std::ranges::sort(order);
      for (int rank = 0; rank < 2; ++rank) {
        routing.note_use(rows_of(layer, order[rank].second));
        right += static_cast<int>(std::ranges::count(ahead, rows_of(layer, order[rank].second)));
      }
    }
    return {static_cast<int>(ahead.size()), right};
  }
  // The same for a hundred tokens, after `warm_up` others.
  std::pair<int, int> hundred(int warm_up, float noise, const std::vector<float>& bias = std::vector<float>(kExperts)) {
    std::pair<int, int> sums;
    for (int i = -warm_up; i < 100; ++i) {
      const auto [guessed, right] = token(noise, bias);
      if (i >= 0) sums = {sums.first + guessed, sums.second + right};
    }
    return sums;
  }

  std::deque<CatalogEntry> entries;
  std::vector<CatalogEntry*> experts[2];
  CatalogEntry* routers[2] = {};
  Catalog catalog;
  Routing routing{catalog};
  std::mt19937 random{3};
};

TEST(Routing, NamesAsManyExpertsAsATokenTakesInStacksAndInModules) {
  for (const bool is_stacked : {true, false}) {
    Mixture model(is_stacked, is_stacked ? "router.layer.weight" : "gate.weight");
    EXPECT_EQ(model.hundred(1, 1e-6F), std::pair(200, 200));
    EXPECT_FALSE(model.routing.router_after(model.entries.front()));
  }
}

TEST(Routing, StopsGuessingWhereTheEarlyScoresSayLittleAndBeginsAgain) {
  Mixture model(true);
  EXPECT_GT(model.hundred(1, 0.05F).second, 180);
  EXPECT_EQ(model.hundred(20, 5).first, 0);
  EXPECT_GT(model.hundred(500, 0.05F).second, 160);
}

TEST(Routing, LearnsABiasThatTheRouterAddsBeforeItChooses) {
  Mixture model(true);
  const auto [guessed, right] = model.hundred(400, 0.05F, model.scores(1));
  EXPECT_GT(right, 150);
  EXPECT_LT(guessed - right, 25);
}

}  // namespace
}  // namespace headrace

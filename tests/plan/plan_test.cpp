#include <gtest/gtest.h>

#include <random>

#include "headrace/error.h"
#include "headrace/residency.h"
#include "plan/use_order.h"
#include "support/errors.h"
#include "support/reference.h"

namespace headrace::testing {
namespace {

std::uint64_t total_bytes(const std::vector<WeightLayout>& weights) {
  std::uint64_t total = 0;
  for (const WeightLayout& weight : weights) total += stored_bytes(weight.format, weight.shape);
  return total;
}

void sweep_budgets(const std::vector<WeightLayout>& weights) {
  std::uint64_t traffic = total_bytes(weights);
  const std::uint64_t smallest = smallest_budget(weights).bytes;
  EXPECT_THROW(plan_residency(weights, smallest - 1), BudgetError);
  for (std::uint64_t budget = smallest; budget < 3 * total_bytes(weights) + 2 * smallest;) {
    const ResidencyPlan plan = plan_residency(weights, budget);
    ASSERT_LE(plan.bytes_read_per_pass, traffic) << "at a budget of " << budget;
    ASSERT_LE(plan.resident_bytes + plan.staging_bytes + plan.scratch_bytes, budget);
    traffic = plan.bytes_read_per_pass;
    // Panels change size at powers of two, so both sides of each are tried.
    const std::uint64_t next = std::bit_ceil(budget + 1);
    budget = budget + 1 == next ? next : std::min(budget + budget / 8, next - 1);
  }
  EXPECT_EQ(traffic, 0);
}

TEST(Plan, MoreBudgetNeverMeansMoreTrafficForAnUnevenModel) {
  std::vector<WeightLayout> weights{{"large", {2048, 1024}}};
  for (int i = 0; i < 8; ++i) weights.push_back({"tiny" + std::to_string(i), {16, 16}});
  sweep_budgets(weights);
}

TEST(Plan, MoreBudgetNeverMeansMoreTrafficForRandomModels) {
  for (std::uint32_t seed = 0; seed < (exhaustive() ? 300 : 10); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto size = [&] { return static_cast<std::int64_t>(1 + random() % (8 << random() % 9)); };
    std::vector<WeightLayout> weights(1 + random() % 30);
    for (WeightLayout& weight : weights) {
      weight = {std::to_string(random()), {size(), size()}, {kKernelTypes[random() % 5]}, WeightUse(random() % 4)};
    }
    sweep_budgets(weights);
  }
}

TEST(Plan, ResidentsAreSpreadEvenly) {
  const std::vector<WeightLayout> weights(12, {"block", {4096, 4096}});
  const ResidencyPlan plan = plan_residency(weights, total_bytes(weights) / 2);
  for (const std::uint64_t resident : plan.resident_bytes_of) {
    EXPECT_NEAR(static_cast<double>(resident) / (64 << 20), 0.42, 0.12);
  }
}

TEST(Plan, OnlyWeightsUsedWholeSetTheSmallestBudget) {
  const std::vector<WeightLayout> weights{{"linear.weight", {8192, 8192}},
                                          {"conv.weight", {1024, 1024, 3, 3}, {DType::kBF16}, WeightUse::kWhole},
                                          {"norm.weight", {256 * 256 * 9}, {DType::kBF16}, WeightUse::kWhole}};
  const SmallestBudget smallest = smallest_budget(weights);
  EXPECT_EQ(smallest.weight, "norm.weight");
  EXPECT_NEAR(static_cast<double>(smallest.bytes), 256 * 256 * 9 * 4, 100'000);
  EXPECT_TRUE(throws<BudgetError>([&] { check_budget(weights, 1'000'000); }, {"'norm.weight'", "2.46 MB"}));
}

Use use(std::size_t weight) { return {weight, 0, 1}; }

TEST(UseOrder, TellsABackwardPassFromAForwardOne) {
  UseOrder order;
  for (int pass = 0; pass < 3; ++pass) {
    for (const std::size_t weight : {1, 2, 3, 4, 3, 2}) order.observe(use(weight));
  }
  EXPECT_EQ(order.predict({use(2), use(3)}), use(4));
  EXPECT_EQ(order.predict({use(4), use(3)}), use(2));
}

TEST(UseOrder, StopsGuessingAfterAMistakeUntilItIsRightAgain) {
  UseOrder order;
  for (const std::size_t weight : {1, 2, 3, 1, 2, 4, 1, 2}) order.observe(use(weight));
  EXPECT_EQ(order.predict(order.recent()), std::nullopt);
  for (const std::size_t weight : {4, 1, 2}) order.observe(use(weight));
  EXPECT_EQ(order.predict(order.recent()), use(4));
}

}  // namespace
}  // namespace headrace::testing

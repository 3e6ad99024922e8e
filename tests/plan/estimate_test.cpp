#include "headrace/internal/estimate.h"

#include <gtest/gtest.h>

namespace headrace::testing {
namespace {

using namespace internal;
using enum Advice::Change;

constexpr std::uint64_t kMega = 1'000'000;

struct FixedMachine final : Machine {
  double disk_bytes_per_second() override { return disk; }
  double memory_bytes_per_second() override { return 1e11; }
  double product_bytes_per_second(const WeightLayout& /*weight*/, std::int64_t /*tokens*/) override { return products; }
  double seconds_per_weight() override { return overhead; }

  double disk = 1e9;
  double products = 1e11;
  double overhead = 0;
};

// 100 weights of 16.8 MB.
Workload layers(std::uint64_t budget_bytes, const Shape& shape = {4096, 2048}) {
  Workload workload{{}, {}, budget_bytes};
  for (int i = 0; i < 100; ++i) workload.weights.push_back({std::to_string(i) + ".weight", shape, {DType::kBF16}});
  return workload;
}

TEST(Estimate, TheSlowestPartSetsThePaceAndIsNamed) {
  FixedMachine machine;
  Workload workload = layers(678 * kMega);
  Estimate found = estimate(workload, machine);
  EXPECT_EQ(found.limit, Limit::kDisk);
  EXPECT_NEAR(found.bytes_read, 1070.0 * kMega, 30.0 * kMega);
  EXPECT_NEAR(found.tokens_per_second, 1 / 1.07, 0.04);

  workload.memory_bytes = 2000 * kMega;
  found = estimate(workload, machine);
  EXPECT_TRUE(found.reads_page_cache && found.tokens_per_second > 20);

  workload = layers(2000 * kMega);
  EXPECT_NEAR(estimate(workload, machine).tokens_per_second, 1e11 / 1.678e9, 0.1);
  EXPECT_EQ(estimate(workload, machine).limit, Limit::kMemory);
  machine.products = 1e10;
  EXPECT_EQ(estimate(workload, machine).limit, Limit::kKernels);
  machine.overhead = 0.01;
  EXPECT_EQ(estimate(workload, machine).limit, Limit::kOverhead);
}

TEST(Estimate, TheCacheDisplacesWeightsAndWhatExceedsTheBudgetIsReadToo) {
  FixedMachine machine;
  Workload workload = layers(678 * kMega);
  const auto empty = static_cast<double>(estimate(workload, machine).bytes_read);
  for (const std::uint64_t bytes : {200 * kMega, 5000 * kMega}) {
    workload.cache_bytes = bytes;
    EXPECT_NEAR(estimate(workload, machine).bytes_read, empty + static_cast<double>(bytes), 50.0 * kMega);
  }
}

TEST(Estimate, AMixtureReadsOnlyItsChosenExperts) {
  FixedMachine machine;
  Workload mixture = layers(678 * kMega, {8, 512, 2048});
  mixture.shape = {{}, 0, 8, 2};
  mixture.shape.mark_experts(mixture.weights);
  EXPECT_NEAR(estimate(mixture, machine).bytes_read, 1070.0 * kMega / 4, 10.0 * kMega);
  for (const Advice& advice : advise(mixture, machine, 4000 * kMega)) EXPECT_NE(advice.change, kDraft);
}

TEST(Estimate, AdviceIsBestFirstAndWithinTheMachinesMemory) {
  FixedMachine machine;
  const auto changes = [&](const Workload& workload, std::uint64_t most_bytes) {
    std::vector<Advice::Change> found;
    for (const Advice& advice : advise(workload, machine, most_bytes)) found.push_back(advice.change);
    return found;
  };
  EXPECT_EQ(changes(layers(678 * kMega), 4000 * kMega), (std::vector{kFourBits, kMoreBudget, kDraft}));
  EXPECT_EQ(changes(layers(100 * kMega), 4000 * kMega), (std::vector{kMoreBudget, kFourBits, kDraft}));
  EXPECT_EQ(changes(layers(100 * kMega), 110 * kMega), (std::vector{kFourBits, kDraft}));
  const std::vector<Advice> advice = advise(layers(100 * kMega), machine, 4000 * kMega);
  EXPECT_EQ(estimate(layers(advice[0].bytes), machine).bytes_read, 0);
  EXPECT_EQ(advice[1].bytes, 100ULL * 4096 * 2048 * 9 / 16);
}

TEST(Estimate, AConfigurationThatMakesNoSenseGivesNoShapeOrAnEmptyCache) {
  for (const char* config : {"", "[]", R"({"architectures": ["BertModel"]})", R"({"architectures": 3})"}) {
    EXPECT_FALSE(model_shape_of(config));
  }
  const auto shape =
      model_shape_of(R"({"architectures": ["XForCausalLM"], "num_attention_heads": -1, "n_layer": "2"})");
  EXPECT_EQ(shape.value_or(ModelShape{{{1, 1, 0}}}).cache_bytes(100, DType::kF32), 0);
}

}  // namespace
}  // namespace headrace::testing

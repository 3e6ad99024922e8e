#include <gtest/gtest.h>

#include <cmath>

#include "headrace/error.h"
#include "headrace/internal/training_script.h"
#include "headrace/sharded_adam.h"
#include "headrace/training_config.h"
#include "support/errors.h"

namespace headrace::testing {
namespace {

TrainingConfig parse(std::string_view json, int world_size = 1) { return parse_training_config(json, world_size); }

TEST(Config, Bf16SkipsOverflowsUnlessToldNotTo) {
  EXPECT_TRUE(parse(R"({"bf16": {"enabled": true}})").loss_scaler.skips_overflows);
  EXPECT_FALSE(parse(R"({"bf16": {"enabled": true, "check_grad_overflow": false}})").loss_scaler.skips_overflows);
  EXPECT_FALSE(parse(R"({"bf16": {"enabled": false}})").loss_scaler.skips_overflows);
}

TEST(Config, ConsecutiveHysteresisForgetsAnOverflowAfterAGoodStep) {
  LossScaler scaler =
      parse(R"({"fp16": {"enabled": true, "initial_scale_power": 3, "consecutive_hysteresis": true}})").loss_scaler;
  std::vector<double> scales;
  for (const bool overflowed : {true, false, true, true}) {
    scaler.update(overflowed);
    scales.push_back(scaler.scale);
  }
  EXPECT_EQ(scales, (std::vector<double>{8, 8, 8, 4}));
}

TEST(Config, ShortNamesSetTheSameValues) {
  const TrainingConfig config =
      parse(R"({"zero_optimization": {"stage": 3, "param_persistence_threshold": 7, "prefetch_bucket_size": 9e2}})");
  EXPECT_EQ(config.persistence_threshold, 7);
  EXPECT_EQ(config.gather_bucket, 900);
}

TEST(Config, PinningFollowsTheSectionThatPutsTheOptimizerOnTheHost) {
  const auto pins = [](const std::string& keys) {
    return parse_script_config(R"({"zero_optimization": {"stage": 3, )" + keys + "}}", 1, {}, {}).pins_memory;
  };
  EXPECT_TRUE(pins(R"("offload_optimizer": {"device": "cpu"}, "offload_param": {"pin_memory": false})"));
  EXPECT_FALSE(pins(R"("offload_optimizer": {"device": "cpu", "pin_memory": false})"));
  EXPECT_FALSE(pins(R"("offload_param": {"device": "cpu", "pin_memory": false})"));
  EXPECT_FALSE(pins(R"("cpu_offload": true, "cpu_offload_use_pin_memory": false)"));
  EXPECT_TRUE(throws<ArgumentError>([&] { pins(R"("offload_param": {"pin_memory": "often"})"); }, {"pin_memory"}));
}

TEST(Config, ASumOfGradientsIsTheMeanOnlyOnOneRank) {
  const char* const json = R"({"gradient_allreduce_op": "sum"})";
  EXPECT_TRUE(parse(json).warnings.empty());
  EXPECT_TRUE(throws<ArgumentError>([&] { parse(json, 2); }, {"'gradient_allreduce_op' would change the result"}));
}

TEST(Config, SchedulesThatNeedPythonAreRefused) {
  for (const char* json : {R"({"scheduler": {"type": "StepLR"}})",
                           R"({"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": [1, 2]}}})",
                           R"({"scheduler": {"type": "WarmupLR", "params": {"last_batch_iteration": 4}}})"}) {
    EXPECT_TRUE(throws<ArgumentError>([&] { parse(json); }, {"'scheduler.", "C++"}));
  }
}

TEST(Config, OneCycleSetsAdamsRateAndBetas) {
  const TrainingConfig config = parse(R"({"gradient_clipping": 0,
      "optimizer": {"type": "Adam", "params": {"bias_correction": false}},
      "scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0.5, "cycle_max_lr": 1, "cycle_min_mom": 0.6}}})");
  const auto ranks = std::make_shared<Ranks>();
  const ShardLayout layout{"w", {1}, DType::kF32, 0};
  ShardedAdam adam(ranks, config, {&layout, 1});
  const auto one = std::make_shared<float>(1);
  const auto bytes = std::as_bytes(std::span(one.get(), 1));
  adam.fill(0, ranks->store().add({"w", {1}, {DType::kF32}}, {memory_extent(bytes, one)}), true, 1);
  adam.shards()[0]->reduce({bytes.data(), one}, 1);
  adam.step(1);
  float weight = 0;
  adam.shards()[0]->gathered().read(0, 1, &weight, DType::kF32, {});
  EXPECT_NEAR(weight, 1 - 0.5 * (1 - 0.6) / std::sqrt(1 - 0.99), 1e-5);
}

TEST(Config, AutoKeepsTheDefaultWithAWarning) {
  const TrainingConfig config = parse(R"({"optimizer": {"type": "Adam", "params": {"lr": "auto"}}})");
  EXPECT_EQ(config.adam->learning_rate, 1e-3);
  ASSERT_EQ(config.warnings.size(), 1);
  EXPECT_NE(config.warnings[0].find("'optimizer.params.lr'"), std::string::npos);
}

}  // namespace
}  // namespace headrace::testing

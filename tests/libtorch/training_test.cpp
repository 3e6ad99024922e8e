// One rank. tests/python/test_cpp.py runs several.
#include <torch/optim/adamw.h>

#include "models.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace headrace::testing {

constexpr const char* kAdamW =
    R"({"optimizer": {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}},
    "gradient_clipping": 0, "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 200}})";

TEST(Training, TracksLibTorchsAdamWFromTheDiskAndLeavesFrozenWeights) {
  const ScratchFolder folder;
  const auto plain = seeded_net();
  const auto model = seeded_net();
  for (const auto& each : {plain, model}) each->block(2).up->weight.set_requires_grad(false);
  std::vector<at::Tensor> unique = plain->parameters();
  unique.pop_back();  // The tie.
  torch::optim::AdamW reference(unique, torch::optim::AdamWOptions(0.01).eps(1e-4).weight_decay(0.1));
  hr::Trainer trainer = hr::initialize(*model, kAdamW, {.budget = "2MB", .offload_dir = folder.path()});
  for (int step = 0; step < 3; ++step) {
    reference.zero_grad();
    plain->loss(some_tokens(5 + step)).backward();
    reference.step();
    const at::Tensor loss = model->loss(some_tokens(5 + step));
    step == 1 ? loss.backward() : void(trainer.backward(loss));
    trainer.step();
  }
  expect_same_weights(*model, *plain, 1e-3);
  EXPECT_EQ(trainer.global_steps(), 3);
  EXPECT_GT(trainer.stats().bytes_written, 2'000'000);
  EXPECT_LE(trainer.stats().peak_bytes, 2'000'000);
}

TEST(Training, EachWayOfTyingHoldsThroughSavingStreamingAndSteps) {
  const auto build = [](bool by_data) {
    at::manual_seed(0);
    const nn::Embedding table(300, 32);
    nn::Linear head(32, 300);
    by_data ? head->weight.set_data(table->weight) : void(head->weight = table->weight);
    return nn::Sequential(table, head);
  };
  nn::Sequential plain = build(false);
  torch::optim::AdamW reference(plain->parameters(), torch::optim::AdamWOptions(0.01).eps(1e-4).weight_decay(0.1));
  plain->forward(some_tokens()).square().mean().backward();
  reference.step();
  for (const bool by_data : {false, true}) {
    const ScratchFolder folder;
    hr::save(*build(by_data), folder.path());
    EXPECT_EQ(Checkpoint::open(folder.path()).ties().size(), 1);
    nn::Sequential model = hr::init_empty_weights([&] { return build(by_data); });
    hr::stream(*model, folder.path());
    hr::Trainer trainer = hr::initialize(*model, kAdamW);
    trainer.backward(model->forward(some_tokens()).square().mean());
    trainer.step();
    EXPECT_TRUE(agrees(model->forward(some_tokens()), plain->forward(some_tokens()), 1e-4)) << by_data;
  }
}

TEST(Training, MisuseIsRefusedByName) {
  const ScratchFolder folder;
  const auto model = seeded_net();
  const auto refuses = [](auto action, std::string_view phrase) { return throws<ArgumentError>(action, {phrase}); };
  EXPECT_TRUE(refuses([&] { hr::initialize(*model, "{"); }, "JSON"));
  EXPECT_TRUE(refuses([&] { hr::initialize(*model, R"({"optimizer": {"type": "SGD"}})"); }, "'SGD'"));
  EXPECT_TRUE(refuses([&] { hr::initialize(*empty_net(), kAdamW); }, "has no values"));
  const at::Tensor& frozen = model->block(1).up->bias.set_requires_grad(false);
  hr::Trainer trainer = hr::initialize(*model, kAdamW);
  trainer.backward(frozen.set_requires_grad(true).sum());
  EXPECT_TRUE(refuses([&] { trainer.step(); }, "'blocks.1.up.bias' was frozen"));
  model->zero_grad();
  EXPECT_EQ(trainer.load_checkpoint(folder.path()), std::nullopt);
  EXPECT_TRUE(refuses([&] { trainer.backward(model->forward(some_tokens())); }, "one value"));
  EXPECT_TRUE(refuses([&] { trainer.set_learning_rate(-1); }, "-1"));
  EXPECT_TRUE(refuses([&] { model->table->weight.detach().zero_(); }, "'table.weight'"));
  EXPECT_TRUE(refuses([&] { hr::stream(*model); }, "sharded"));
  model->block(0).to(at::kDouble);
  EXPECT_TRUE(refuses([&] { trainer.step(); }, "'blocks.0.norm.weight' was cast"));
}

}  // namespace headrace::testing

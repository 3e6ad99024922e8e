#include <ATen/DLConvertor.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/optim/sgd.h>
#include <torch/serialize.h>

#include <future>

#include "models.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace headrace::testing {

class Streaming : public ::testing::Test {
 protected:
  static constexpr std::uint64_t kBudget = 400'000;  // A third of the weights.

  Streaming() {
    hr::save(*plain, folder.path());
    hr::stream(*model, folder.path(), {.budget = kBudget, .io = IoMode::kDirect});
  }

  ScratchFolder folder;
  std::shared_ptr<Net> plain = seeded_net();
  std::shared_ptr<Net> model = empty_net();
};

TEST_F(Streaming, AgreesWithinTheBudgetAndReadsAhead) {
  for (const std::int64_t length : {1, 7, 200, 7}) {
    EXPECT_TRUE(agrees(model->forward(some_tokens(length)), plain->forward(some_tokens(length))));
    const c10::InferenceMode inference;
    EXPECT_TRUE(agrees(model->forward(some_tokens(length).t()), plain->forward(some_tokens(length).t())));
  }
  const StoreStats stats = hr::stats(*model);
  EXPECT_EQ(stats.budget_bytes, kBudget);
  EXPECT_GT(stats.bytes_read, 10 * kBudget);
  EXPECT_GT(stats.prefetch_hits, stats.prefetch_misses);
  EXPECT_EQ(stats.bytes_written, 0);
}

TEST_F(Streaming, LinearAndEmbeddingTakeWeightsLargerThanTheBudget) {
  hr::stream(*model, folder.path(), {.budget = "100KB"});
  EXPECT_TRUE(agrees(model->forward(some_tokens()), plain->forward(some_tokens())));
  EXPECT_TRUE(throws<BudgetError>([&] { model->table->weight.cumsum(0); },
                                  {"aten::cumsum needs", "of 'table.weight'", "smallest budget"}));
  EXPECT_TRUE(throws<RangeError>([&] { model->forward(torch::tensor({300})); }, {"300"}));
  EXPECT_TRUE(agrees(model->forward(some_tokens()), plain->forward(some_tokens())));
}

TEST_F(Streaming, ElementwiseOperatorsAndReductionsTakeWeightsLargerThanTheBudget) {
  hr::stream(*model, folder.path(), {.budget = "100KB"});
  const at::NoGradGuard no_graph;
  const at::Tensor x = torch::randn({3, 128});
  using Weight = const at::Tensor&;
  const std::vector<std::function<at::Tensor(Weight)>> uses{
      [&](Weight w) { return (w * x[0] - w).exp() + w.t().abs().t(); },
      [&](Weight w) { return w.slice(0, 0, 128) + w.slice(0, -128).t(); },
      [&](Weight w) { return torch::ones(w.sizes()).add_(w, 2) + torch::empty(w.sizes()).copy_(w); },
      [&](Weight w) { return w.sum(0) + w.mean({0}, true) + w.amin(0) + w.max() + w.sum(at::kDouble).to(at::kFloat); },
      [&](Weight w) { return w.norm(1, {-1}) + w.norm() + w.t().amax(0) + w.any(1) + w.all(); },
      [&](Weight w) {
        at::Tensor out = torch::empty({0});
        return torch::mm_out(out, x, w.t()).clone();
      },
      [&](Weight w) { return w.mul_(3).t().add_(x[1].unsqueeze(1)).clone(); },
      [&](Weight w) { return w.slice(1, 1, 99, 2).zero_().sum(1) + w.copy_(w.clone().flip(0)).sum(1); }};
  for (std::size_t i = 0; i < uses.size(); ++i) {
    EXPECT_TRUE(agrees(uses[i](model->table->weight), uses[i](plain->table->weight))) << i;
  }
}

TEST_F(Streaming, NarrowStorageRoundsOnlyTheWeights) {
  hr::stream(*model, folder.path(), {.budget = "25%", .storage_dtype = at::kBFloat16});
  const at::NoGradGuard no_graph;
  for (const at::Tensor& weight : plain->parameters()) {
    if (weight.dim() == 2) weight.copy_(weight.to(at::kBFloat16));
  }
  EXPECT_TRUE(agrees(model->forward(some_tokens()), plain->forward(some_tokens())));
  const ScratchFolder out;
  hr::save(*model, out.path());
  EXPECT_EQ(Checkpoint::open(out.path()).find("table.weight")->format.dtype, DType::kBF16);
  hr::stream(*model, folder.path(), {.budget = "25%", .storage_dtype = at::kFloat8_e4m3fn});
  EXPECT_TRUE(agrees(model->forward(some_tokens()), plain->forward(some_tokens()), 0.03));
}

TEST_F(Streaming, ACastReadsNothingAndKeepsItStreamed) {
  const std::uint64_t before = hr::stats(*model).bytes_read;
  model->block(0).to(at::kBFloat16);
  plain->block(0).to(at::kBFloat16);
  EXPECT_LE(hr::stats(*model).bytes_read - before, kBudget / 2);  // Reading ahead may go on meanwhile.
  const at::Tensor x = torch::randn({3, 128}, at::kBFloat16);
  EXPECT_TRUE(agrees(model->block(0).forward(x), plain->block(0).forward(x), 0.02));
  model->block(0).to(at::kFloat);
  plain->block(0).to(at::kFloat);
  EXPECT_EQ(hr::stats(model->block(0)).budget_bytes, kBudget);
  expect_same_weights(*model, *plain);
}

TEST_F(Streaming, OperatorsOfEveryKindAgree) {
  const at::Tensor x = torch::randn({3, 128});
  const at::Tensor rows = torch::tensor({5, 0, 5});
  using Weight = const at::Tensor&;
  const std::vector<std::function<at::Tensor(Weight)>> uses{
      [&](Weight w) { return w.matmul(x.t()); },
      [&](Weight w) { return w.mv(x[0]); },
      [&](Weight w) { return torch::addmm(x.select(1, 0).unsqueeze(1), x, w.t(), 0.5, 2); },
      [&](Weight w) { return x.expand({2, 3, 128}).bmm(w.view({2, 128, 128})); },
      [&](Weight w) { return x.slice(1, 0, 40).mm(w.slice(0, 3, 43).slice(1, 1, 99, 2)); },
      [&](Weight w) { return w.index_select(0, rows) + w.index({rows}); },
      [&](Weight w) { return torch::cat({w.chunk(4)[1], x, w[7].unsqueeze(0)}); },
      [&](Weight w) { return w.t().contiguous() + w.t().reshape({128, 256}); },
      [&](Weight w) { return std::get<0>(w.max(1)) * w.norm() + w[2][3].item<float>(); },
      [&](Weight w) { return torch::zeros_like(w) + w.new_ones({128}) + w.to(at::kLong) + w.view(at::kInt).sign(); },
      [&](Weight w) { return torch::conv2d(torch::ones({1, 8, 6, 6}), w.view({256, 8, 4, 4})); },
      [&](Weight w) { return torch::empty({256, 128}).copy_(w); },
      [&](Weight w) { return torch::_foreach_mul({w, w}, 2)[1] + w.slice(0, 0, 0).sum(); }};
  for (std::size_t i = 0; i < uses.size(); ++i) {
    EXPECT_TRUE(agrees(uses[i](model->block(3).up->weight), uses[i](plain->block(3).up->weight))) << i;
  }
  EXPECT_EQ(c10::str(model->block(0).up->bias.detach()), c10::str(plain->block(0).up->bias.detach()));
  EXPECT_TRUE(throws<c10::Error>([&] { model->table->weight.data_ptr(); }, {"'table.weight' has no address"}));
}

TEST_F(Streaming, ThreadsThatEditOneWeightKeepEveryEdit) {
  const at::Tensor weight = model->block(0).up->weight.detach().zero_();
  const auto edit = [&] {
    for (int i = 0; i < 20; ++i) {
      weight[i].add_(1);
      weight.index_add_(0, torch::tensor({i}), torch::ones({1, weight.size(1)}));
    }
  };
  std::vector<std::future<void>> threads(3);
  for (auto& thread : threads) thread = std::async(std::launch::async, edit);
  for (auto& thread : threads) thread.get();
  at::Tensor expected = torch::zeros(weight.sizes());
  expected.slice(0, 0, 20).fill_(6);
  EXPECT_TRUE(weight.clone().equal(expected));
}

TEST_F(Streaming, RowsAreEditedByNumberInAWeightLargerThanTheBudget) {
  hr::stream(*model, folder.path(), {.budget = "100KB"});
  const at::Tensor x = torch::randn({3, 128});
  for (const auto& each : {plain, model}) {
    at::Tensor table = each->table->weight.detach();
    table.index_put_({torch::tensor({299, 3, -100})}, x);
    table.index_put_({torch::arange(300) % 140 == 0}, 2 * x);
    table.index_add_(0, torch::tensor({7, 200, 7}), x, 2).index_fill_(0, torch::tensor({-2}), 5);
    table.index_copy_(0, torch::tensor({50, 40, 60}), x);
    torch::embedding_renorm_(table, torch::tensor({{1, 250}}), 1, 2);
  }
  EXPECT_TRUE(model->table->weight.clone().equal(plain->table->weight));
}

TEST_F(Streaming, AnOperatorInTilesSeesAllOfAnEditOrNoneOfIt) {
  const at::Tensor weight = model->table->weight.detach().zero_();
  auto editing = std::async(std::launch::async, [&] {
    for (int i = 0; i < 100; ++i) weight.add_(1);
  });
  while (editing.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
    for (const at::Tensor& seen : {weight * 1, weight.sum(1)}) ASSERT_TRUE(seen.min().equal(seen.max()));
    ASSERT_FALSE((weight - weight).any().item<bool>());
  }
}

TEST_F(Streaming, EditsAndTrainingSurviveEvictionAndAreSaved) {
  for (const auto& each : {plain, model}) {
    torch::optim::SGD optimizer({each->block(0).up->weight, each->block(3).norm->bias, each->table->weight}, 0.5);
    for (int step = 0; step < 2; ++step) {
      optimizer.zero_grad();
      each->loss(some_tokens()).backward();
      optimizer.step();
    }
    const at::NoGradGuard no_graph;
    each->block(1).down->weight.slice(0, 3, 9).t().mul_(3);
    each->block(2).up->weight.copy_(each->block(1).up->weight);
    each->block(2).up->bias.index_put_({torch::tensor({1, 4})}, 9);
  }
  EXPECT_TRUE(agrees(model->forward(some_tokens()), plain->forward(some_tokens())));
  EXPECT_GT(hr::stats(*model).bytes_written, 0);
  Net loaded;
  hr::load(loaded, folder.path());
  expect_same_weights(loaded, *seeded_net());
  hr::save(*model, folder.path());
  hr::load(loaded, folder.path());
  expect_same_weights(loaded, *plain, 1e-4);
  expect_same_weights(*model, loaded);
}

TEST_F(Streaming, LibTorchsOwnLoadFillsIt) {
  const auto other = std::make_shared<Net>();
  torch::save(other, folder.path() / "other.pt");
  torch::load(model, folder.path() / "other.pt");
  expect_same_weights(*model, *other);
  EXPECT_GT(hr::stats(*model).bytes_written, 0);
}

TEST_F(Streaming, ThreadsShareAModel) {
  const at::Tensor expected = plain->forward(some_tokens());
  std::vector<std::future<at::Tensor>> results(6);
  for (auto& result : results) result = std::async(std::launch::async, [&] { return model->forward(some_tokens()); });
  for (auto& result : results) EXPECT_TRUE(agrees(result.get(), expected));
}

TEST_F(Streaming, BadArgumentsChangeNothing) {
  const auto refuses = [&](const hr::StreamOptions& options, std::string_view phrase) {
    return throws<HeadraceError>([&] { hr::stream(*plain, folder.path(), options); }, {phrase});
  };
  EXPECT_TRUE(refuses({.budget = "plenty"}, "'plenty'"));
  EXPECT_TRUE(refuses({.budget = -1}, "'-1'"));
  EXPECT_TRUE(refuses({.budget = "1KB"}, "smallest budget"));
  EXPECT_TRUE(refuses({.dtype = at::kLong}, "cannot compute in int64"));
  EXPECT_TRUE(refuses({.storage_dtype = at::kShort}, "cannot be stored as int16"));
  EXPECT_TRUE(throws<ArgumentError>([&] { hr::stats(*plain); }, {"no streamed weights"}));
  EXPECT_TRUE(throws<ArgumentError>([&] { hr::stream(*empty_net()); }, {"has no values"}));
  EXPECT_TRUE(throws<ArgumentError>([&] { empty_net()->forward(some_tokens()); }, {"init_empty_weights"}));
  std::filesystem::resize_file(folder.path() / "model.safetensors", 1000);
  EXPECT_TRUE(throws<CheckpointError>([&] { model->forward(some_tokens()); }, {"model.safetensors"}));
}

TEST_F(Streaming, WorksInsideInferenceMode) {
  const c10::InferenceMode inference;
  for (const auto& each : {empty_net(), std::make_shared<Net>(), model}) {
    hr::stream(*each, folder.path(), {.budget = kBudget});
    EXPECT_TRUE(agrees(each->forward(some_tokens()), plain->forward(some_tokens())));
    hr::load(*each, folder.path());
    expect_same_weights(*each, *plain);
  }
}

TEST(EmptyWeights, AModelLargerThanMemoryIsBuiltWithRealBuffers) {
  const std::uint64_t before = peak_process_bytes();
  const auto huge = hr::init_empty_weights([] {
    std::async(std::launch::async, [] { EXPECT_TRUE(nn::Linear(3, 3)->weight.isfinite().all().item<bool>()); }).get();
    auto net = std::make_shared<Net>(8192, 500);
    net->block(499).up->bias.set_data(torch::ones({16384}));
    return net;
  });
  EXPECT_LT(peak_process_bytes() - before, 200'000'000);
  EXPECT_THROW(huge->block(499).up->bias.sum(), ArgumentError);
  EXPECT_GT(huge->block(499).gain.sum().item<float>(), 1000);
  EXPECT_GT(nn::Linear(3, 3)->weight.abs().sum().item<float>(), 0);
}

TEST(Convolutions, TakeAWeightThatExceedsTheBudgetInBothPasses) {
  const auto check = [](const auto& options, auto layer) {
    const auto plain = decltype(layer)(options);
    for (std::size_t i = 0; i < 2; ++i) layer->parameters()[i].detach().copy_(plain->parameters()[i]);
    hr::stream(*layer, {.budget = "128KB"});
    const at::Tensor x = torch::randn({2, 192, 5, 5}).requires_grad_();
    const auto results = [&](auto each) {
      const at::Tensor y = each(x);
      auto all = torch::autograd::grad({y.square().sum()}, {x, each->weight, each->bias});
      all.push_back(y);
      return all;
    };
    const auto actual = results(layer);
    const auto expected = results(plain);
    for (std::size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(agrees(actual[i], expected[i])) << i;
  };
  const auto grouped = nn::Conv2dOptions(192, 90, 3).groups(2).padding(1);
  check(grouped, nn::Conv2d(grouped));
  const auto transposed = nn::ConvTranspose2dOptions(192, 40, 3).stride(2);
  check(transposed, nn::ConvTranspose2d(transposed));
}

TEST(EmptyWeights, StockModulesStream) {
  const auto check = [](auto build, auto run) {
    const ScratchFolder folder;
    auto plain = build();
    auto model = hr::init_empty_weights(build);
    plain->eval();
    model->eval();
    hr::save(*plain, folder.path());
    hr::stream(*model, folder.path(), {.budget = "300KB"});
    const at::Tensor expected = run(plain);
    EXPECT_TRUE(agrees(run(model), expected)) << plain->name();
    hr::stream(*plain, {.budget = "300KB"});
    EXPECT_TRUE(agrees(run(plain), expected)) << plain->name();
  };
  const at::Tensor x = torch::randn({5, 3, 32});
  check([] { return nn::Sequential(nn::Conv1d(3, 8, 3), nn::BatchNorm1d(8), nn::PReLU(), nn::GroupNorm(2, 8)); },
        [&](auto& m) { return m->forward(x); });
  check([] { return nn::LSTM(nn::LSTMOptions(32, 16).num_layers(2)); }, [&](auto& m) { return std::get<0>(m(x)); });
  check(
      [] {
        return nn::TransformerEncoder(
            nn::TransformerEncoderLayer(nn::TransformerEncoderLayerOptions(32, 4).dim_feedforward(64)), 3);
      },
      [&](auto& m) { return m(x); });
}

TEST(DLPack, ALeaseLastsAsLongAsItsTensor) {
  const ScratchFolder folder;
  const at::Tensor values = torch::randn({300, 200}, at::kBFloat16);
  hr::save_state_dict({{"w", values}}, folder.path());
  at::Tensor lent;
  {
    WeightStore store({1'000'000});
    const Weight weight = store.add(Checkpoint::open(folder.path()).tensors()[0]);
    const LeaseRequest requests[] = {{&weight, DType::kBF16}, {&weight, DType::kF32, 200, 400}};
    const std::vector<Lease> leases = store.lease(requests, {});
    EXPECT_TRUE(throws<ArgumentError>([&] { to_dlpack(leases[0], DType::kF32, {300, 200}); }, {"120000 bytes"}));
    EXPECT_TRUE(
        agrees(at::fromDLPack(to_dlpack(leases[1], DType::kF32, {2, 200})), values.slice(0, 1, 3).to(at::kFloat), 0));
    lent = at::fromDLPack(to_dlpack(leases[0], DType::kBF16, {3, 100, 200}));
  }
  EXPECT_TRUE(agrees(lent, values.view({3, 100, 200}), 0));
}

}  // namespace headrace::testing

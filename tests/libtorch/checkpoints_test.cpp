#include <fstream>

#include "models.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace headrace::testing {

TEST(Checkpoints, AModelComesBackWithItsTieStoredOnce) {
  const ScratchFolder folder;
  const auto saved = seeded_net();
  hr::save(*saved, folder.path(), {.max_shard_size = 300'000, .variant = "mine"});
  const Checkpoint files = Checkpoint::open(folder.path(), {"mine"});
  EXPECT_EQ(files.ties(), (std::map<std::string, std::string>{{"head.weight", "table.weight"}}));
  EXPECT_NE(files.tensors().front().file, files.tensors().back().file);

  for (const auto& model : {std::make_shared<Net>(), empty_net()}) {
    const hr::LoadReport report = hr::load(*model, folder.path(), {.variant = "mine"});
    EXPECT_TRUE(report.missing.empty() && report.extra.empty());
    expect_same_weights(*model, *saved);
    EXPECT_TRUE(model->table->weight.requires_grad());
    EXPECT_TRUE(agrees(model->forward(some_tokens()), saved->forward(some_tokens()), 0));
  }
  EXPECT_TRUE(throws<CheckpointError>([&] { hr::load(*saved, folder.path(), {.variant = "fp16"}); }, {"'mine'"}));
}

TEST(Checkpoints, MissingAndExtraKeysAreReportedAndAnErrorChangesNothing) {
  const ScratchFolder folder;
  hr::save(*seeded_net(), folder.path());
  hr::StateDict tensors = hr::load_state_dict(folder.path());
  EXPECT_TRUE(tensors.at("head.weight").is_same(tensors.at("table.weight")));
  tensors["stray"] = tensors.extract("blocks.1.up.bias").mapped();
  hr::save_state_dict(tensors, folder.path());

  Net model;
  const at::Tensor table = model.table->weight.clone();
  const at::Tensor bias = model.block(1).up->bias.clone();
  EXPECT_TRUE(
      throws<CheckpointError>([&] { hr::load(model, folder.path()); }, {"lacks 1", "'blocks.1.up.bias'", "'stray'"}));
  EXPECT_TRUE(agrees(model.table->weight, table, 0));
  EXPECT_TRUE(throws<ArgumentError>([&] { hr::load(*empty_net(), folder.path(), {.allow_missing = true}); },
                                    {"'blocks.1.up.bias' has no values"}));
  Net narrow(64);
  EXPECT_TRUE(throws<CheckpointError>([&] { hr::load(narrow, folder.path()); }, {"[300, 128]", "[300, 64]"}));
  EXPECT_TRUE(throws<ArgumentError>(
      [&] { hr::load(model, folder.path(), {.rename = [](const std::string&) { return "x"; }}); }, {"both"}));

  const hr::LoadReport report = hr::load(model, folder.path(), {.allow_missing = true});
  EXPECT_EQ(report.missing, std::vector<std::string>{"blocks.1.up.bias"});
  EXPECT_EQ(report.extra, std::vector<std::string>{"stray"});
  EXPECT_TRUE(agrees(model.block(1).up->bias, bias, 0));
  hr::load(model, folder.path(),
           {.rename = [](const std::string& name) { return name == "stray" ? "blocks.1.up.bias" : name; }});
  expect_same_weights(model, *seeded_net());
}

TEST(Checkpoints, AnAdapterBesideTheWeightsIsLeftOutWithAWarning) {
  struct Warnings : c10::WarningHandler {
    void process(const c10::Warning& warning) override { texts.push_back(warning.msg()); }
    std::vector<std::string> texts;
  } warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  const ScratchFolder folder;
  hr::save(*seeded_net(), folder.path());
  std::ofstream(folder.path() / "adapter_config.json") << "{}";
  Net model;
  hr::load(model, folder.path() / "model.safetensors");
  EXPECT_TRUE(warnings.texts.empty());
  hr::load(model, folder.path());
  hr::stream(model, folder.path());
  expect_same_weights(model, *seeded_net());
  ASSERT_EQ(warnings.texts.size(), 2U);
  for (const std::string& text : warnings.texts)
    EXPECT_NE(text.find("adapter, which is not applied"), std::string::npos);
}

TEST(Checkpoints, WrappersAreSeenThroughAndAnotherPrefixIsNamed) {
  const ScratchFolder folder;
  hr::save(*seeded_net(), folder.path());
  const auto under = [](const std::string& prefix) {
    return [prefix](const std::string& name) { return prefix + name; };
  };
  Net model;
  EXPECT_TRUE(throws<CheckpointError>(
      [&] { hr::load(model, folder.path(), {.rename = under("net."), .allow_missing = true}); }, {"prefix 'net.'"}));
  hr::load(model, folder.path(), {.rename = under("module._orig_mod.")});
  expect_same_weights(model, *seeded_net());
}

TEST(Checkpoints, NarrowStorageKeepsVectorsBuffersAndTheOutputTableWide) {
  const ScratchFolder folder;
  const auto model = seeded_net();
  hr::save(*model, folder.path(), {.storage_dtype = at::kFloat8_e4m3fn});
  const Checkpoint files = Checkpoint::open(folder.path());
  EXPECT_EQ(files.find("blocks.0.up.weight")->format, (StorageFormat{DType::kF8E4M3, true}));
  EXPECT_EQ(files.find("table.weight")->format.dtype, DType::kF16);
  EXPECT_EQ(files.find("blocks.0.up.bias")->format.dtype, DType::kF32);
  Net loaded;
  hr::load(loaded, folder.path());
  expect_same_weights(loaded, *model, 0.04);
}

TEST(Checkpoints, QuantizedWeightsAreTheSameFromSaveAndStreamAndOpenInPlace) {
  for (const at::ScalarType storage : {at::kChar, at::ScalarType::Int4}) {
    const ScratchFolder saved;
    const ScratchFolder again;
    const auto model = seeded_net();
    hr::save(*model, saved.path(), {.storage_dtype = storage});
    EXPECT_NE(Checkpoint::open(saved.path()).find("blocks.0.up.weight")->format.codec, nullptr);
    Net loaded;
    hr::load(loaded, saved.path());
    expect_same_weights(loaded, *model, storage == at::kChar ? 0.01 : 0.1);
    hr::stream(*model, {.storage_dtype = storage});
    expect_same_weights(*model, loaded);
    hr::stream(*model, saved.path(), {.budget = 400'000});
    hr::save(*model, again.path());
    const auto bytes_in = [](const ScratchFolder& folder) {
      return local_file_system().open(folder.path() / "model.safetensors")->read_all();
    };
    EXPECT_TRUE(bytes_in(again) == bytes_in(saved));
  }
}

TEST(Checkpoints, OddTensorsAreSavedOrRefusedByName) {
  const ScratchFolder folder;
  const at::Tensor matrix = torch::randn({5, 6});
  const hr::StateDict odd{{"whole", matrix},
                          {"turned", matrix.t()},
                          {"part", matrix[2]},
                          {"none", torch::empty({0, 3})},
                          {"one", torch::tensor(true)}};
  hr::save_state_dict(odd, folder.path());
  const hr::StateDict loaded = hr::load_state_dict(folder.path());
  for (const auto& [name, tensor] : odd) EXPECT_TRUE(agrees(loaded.at(name), tensor, 0)) << name;
  for (const at::Tensor& bad : {at::Tensor(), matrix.to_sparse(), matrix.to(at::kMeta)}) {
    EXPECT_TRUE(throws<ArgumentError>([&] { hr::save_state_dict({{"bad", bad}}, folder.path()); }, {"'bad'"}));
  }
  EXPECT_TRUE(throws<ArgumentError>([&] { hr::save(*empty_net(), folder.path()); }, {"'table.weight' has no values"}));
  EXPECT_EQ(hr::load_state_dict(folder.path()).size(), odd.size());
}

}  // namespace headrace::testing

#include "models.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace headrace::testing {
namespace {

// Saves a bfloat16 model with one layer in fp8 and one in GPTQ, and returns the model that they stand for.
std::shared_ptr<Net> save_quantized_net(const ScratchFolder& folder) {
  const torch::NoGradGuard no_grad;
  auto net = seeded_net();
  hr::save(*net, folder.path(), {.storage_dtype = at::kBFloat16});
  hr::load(*net, folder.path());
  hr::StateDict tensors = hr::load_state_dict(folder.path());

  const at::Tensor fp8 = tensors["blocks.0.up.weight"] = (net->block(0).up->weight * 64).to(at::kFloat8_e4m3fn);
  const at::Tensor row_scales = tensors["blocks.0.up.weight_scale"] = torch::rand({256, 1}) / 64;
  net->block(0).up->weight.copy_(fp8.to(at::kFloat) * row_scales);

  // With 8 bits, a word holds an output's codes for four inputs in a row.
  const at::Tensor codes = torch::randint(256, {256, 128}, at::kByte);
  const at::Tensor scales = tensors["blocks.1.up.scales"] = (torch::rand({1, 256}) / 1024).to(at::kHalf);
  tensors["blocks.1.up.qweight"] = codes.view(at::kInt).t();
  tensors["blocks.1.up.qzeros"] = torch::full({1, 256}, 127, at::kByte).view(at::kInt);
  tensors.erase("blocks.1.up.weight");
  net->block(1).up->weight.copy_((codes.to(at::kFloat) - 128) * scales.t().to(at::kFloat));

  hr::save_state_dict(tensors, folder.path());
  folder.write("config.json", R"({"dtype": "bfloat16", "quantization_config": {"quant_method": "gptq", "bits": 8}})");
  return net;
}

}  // namespace

TEST(Quantized, WeightsAreDecodedForAModelAndRawInAStateDict) {
  const ScratchFolder folder;
  const auto expected = save_quantized_net(folder);
  const auto loaded = empty_net(), streamed = empty_net();
  EXPECT_TRUE(hr::load(*loaded, folder.path()).extra.empty());
  expect_same_weights(*loaded, *expected);
  hr::stream(*streamed, folder.path(), {.exact = true});
  EXPECT_TRUE(agrees(streamed->forward(some_tokens()), expected->forward(some_tokens()), 1e-4));
  EXPECT_EQ(hr::load_state_dict(folder.path()).at("blocks.1.up.qweight").scalar_type(), at::kInt);

  Net own;
  const at::Tensor scales = own.block(0).up->register_buffer("weight_scale", torch::zeros({256, 1}));
  hr::load(own, folder.path());
  EXPECT_TRUE(agrees(own.block(0).up->weight * scales, expected->block(0).up->weight, 0));
}

TEST(Quantized, AnUneditedModelKeepsItsBytesAndItsDeclaration) {
  const ScratchFolder folder, saved;
  save_quantized_net(folder);
  const auto model = empty_net();
  hr::stream(*model, folder.path());
  hr::save(*model, saved.path());
  for (const char* const name : {"model.safetensors", "config.json"}) EXPECT_EQ(saved.read(name), folder.read(name));

  model->block(1).up->bias.detach().add_(1);
  hr::save(*model, saved.path());
  EXPECT_EQ(hr::load_state_dict(saved.path()).at("blocks.1.up.weight").scalar_type(), at::kBFloat16);
  EXPECT_EQ(saved.read("config.json"), R"({"dtype": "bfloat16"})");
}

TEST(Quantized, AnEditedModelIsSavedInItsOriginalDtype) {
  const ScratchFolder folder, saved;
  const auto expected = save_quantized_net(folder);
  const auto model = empty_net();
  hr::stream(*model, folder.path());
  for (const auto& each : {model, expected}) each->block(2).up->weight.detach().mul_(2);
  hr::save(*model, saved.path());
  const hr::StateDict tensors = hr::load_state_dict(saved.path());
  for (const std::size_t block : {0, 1, 2}) {
    const at::Tensor& weight = tensors.at("blocks." + std::to_string(block) + ".up.weight");
    EXPECT_EQ(weight.scalar_type(), at::kBFloat16);
    EXPECT_TRUE(agrees(weight, expected->block(block).up->weight.to(at::kBFloat16), 0));
  }
}

TEST(Quantized, WhatWouldBeMisreadIsRefused) {
  const ScratchFolder folder;
  save_quantized_net(folder);
  Net model;
  hr::StateDict tensors = hr::load_state_dict(folder.path());
  tensors.erase("blocks.1.up.scales");
  hr::save_state_dict(tensors, folder.path());
  EXPECT_TRUE(
      throws<CheckpointError>([&] { hr::load(model, folder.path()); }, {"'blocks.1.up.scales', which is missing"}));
  folder.write("config.json", R"({"quantization_config": {"quant_method": "hqq"}})");
  EXPECT_TRUE(throws<CheckpointError>([&] { hr::stream(model, folder.path()); }, {"quantized as 'hqq'"}));
}

}  // namespace headrace::testing

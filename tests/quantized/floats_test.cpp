// fp8 and floats of 4 bits, from each maker. tests/python compares values with the makers' own libraries.
#include <cmath>

#include "support/raw_tensors.h"

namespace headrace::testing {
namespace {

using enum DType;

const std::string kBlockFp8 = R"({"quant_method": "fp8", "weight_block_size": [128, 128]})";

// Codes of 1, so that each value is its scale.
Tensors ones(const std::string& declaration, const std::string& scales, const Shape& grid,
             const Shape& shape = {192, 160}) {
  return Tensors(declaration).fill("a.weight", kF8E4M3, shape, kFp8One).set("a." + scales, kF32, grid, one_more);
}

TEST(QuantizedFp8, BlocksAtTheEdgesArePartialAndNeverGuessedAt) {
  const QuantizedWeight weight =
      ones(kBlockFp8, "weight_scale_inv", {2, 2}).fill("a.activation_scale", kF32, {}).weight();
  EXPECT_EQ(weight.layout, "fp8, blocks of 128 x 128");
  expect_values(weight, {192, 160}, [](std::int64_t at) { return one_more(at / 160 / 128 * 2 + at % 160 / 128); });
  EXPECT_TRUE(ones("", "weight_scale_inv", {2, 2})
                  .is_refused({"quantized as 'fp8'", "'a.weight_scale_inv'", "no configuration"}));
  EXPECT_EQ(ones("", "weight_scale_inv", {2, 4}, {256, 256}).weight().layout, "fp8, blocks of 128 x 64");
}

TEST(QuantizedFp8, AMissingOrMisshapenScaleIsNamed) {
  Tensors tensors = ones(kBlockFp8, "weight_scale_inv", {1, 2});
  EXPECT_TRUE(tensors.is_refused({"'a.weight_scale_inv' has the shape [1, 2]", "needs [2, 2]"}));
  EXPECT_TRUE(ones(kBlockFp8, "weight_scale_inv", {1, 1}).is_refused({"needs [2, 2]"}));
  EXPECT_TRUE(tensors.without("a.weight_scale_inv").is_refused({"'a.weight_scale_inv', which is missing"}));
  EXPECT_TRUE(tensors.fill("a.weight_scale_inv", kI32, {2, 2}).is_refused({"'a.weight_scale_inv' is", "float32"}));
}

TEST(QuantizedFp8, ExpertsOfFourBitsAreMixedInAndStacksHaveAPartEach) {
  Tensors tensors(kBlockFp8);
  tensors.set("a.weight", kI8, {3, 32}, some_byte).fill("a.scale", kF8E8M0, {3, 2}, 128);
  expect_values(tensors.weight(), {3, 64}, [](std::int64_t at) { return 2 * e2m1_at(at); });

  Tensors stack(kBlockFp8);
  stack.fill("e.up_proj", kF8E4M3, {3, 130, 8}, kFp8One).set("e.up_proj_scale_inv", kF32, {3, 2, 1}, one_more);
  EXPECT_EQ(stack.weight().weight.parts.size(), 3U);
  expect_values(stack.weight(), {3, 130, 8},
                [](std::int64_t at) { return one_more(at / 1040 * 2 + at % 1040 / 1024); });
}

TEST(QuantizedFp8, LlamaFoursExpertsAreScaledByColumnEvenWhereTheScalesLookLikeRows) {
  Tensors tensors(R"({"quant_method": "fbgemm_fp8"})");
  tensors.fill("e.down_proj", kF8E4M3, {2, 8, 8}, kFp8One).set("e.down_proj_scale", kF32, {2, 8, 1}, one_more);
  expect_values(tensors.weight(), {2, 8, 8}, [](std::int64_t at) { return one_more(at / 64 * 8 + at % 8); });
}

TEST(QuantizedFp8, AConvolutionHasARowForEachOutput) {
  expect_values(ones("", "weight_scale", {4, 1, 1, 1}, {4, 2, 3, 3}).weight(), {4, 2, 3, 3},
                [](std::int64_t at) { return one_more(at / 18); });
}

TEST(QuantizedFp8, ScalesThatTheModelTakesAreLeftWithTheirCodes) {
  for (const std::string& declaration :
       {std::string(), kBlockFp8, std::string(R"({"quant_method": "gptq", "bits": 5})")}) {
    Tensors tensors = ones(declaration, "weight_scale", {192, 1});
    for (auto& entry : tensors.by_name) entry.second.is_taken = true;
    EXPECT_TRUE(tensors.read().weights.empty());
  }
}

TEST(QuantizedFp8, ScalesOfTheCacheAreDroppedAndThoseThatChangeResultsAreRefused) {
  Tensors tensors = ones("", "weight_scale", {});
  tensors.fill("a.k_scale", kF32, {}).fill("b.v_scale", kF32, {}).fill("b.q_scale", kF32, {64});
  EXPECT_EQ(tensors.read().unneeded, (std::vector<std::string>{"a.k_scale", "b.v_scale"}));
  for (const char* name : {"a.pre_quant_scale", "a.weight_scale_2", "a.weight_zero_point", "a.svdquant_lora_a"}) {
    EXPECT_TRUE(Tensors(tensors).fill(name, kF32, {160}).is_refused({name}));
  }
}

TEST(QuantizedComfyUi, AllThreeMarkingsAreRead) {
  const auto twice = [](std::int64_t) { return 2.0F; };
  Tensors old;
  old.fill("m.scaled_fp8", kF8E4M3, {0})
      .fill("m.a.weight", kF8E4M3, {4, 8}, kFp8One)
      .set("m.a.scale_weight", kF32, {}, twice);
  expect_values(old.fill("m.a.scale_input", kF32, {}).weight(), {4, 8}, twice);
  EXPECT_TRUE(old.without("m.a.scale_weight").is_refused({"'m.a.scale_weight', which is missing"}));
  old.fill("m.b.weight", kF16, {4, 8}).set("m.b.scale_weight", kF32, {}, one_more);
  EXPECT_EQ(old.read().unneeded, (std::vector<std::string>{"m.b.scale_weight", "m.scaled_fp8"}));
  EXPECT_TRUE(old.set("m.b.scale_weight", kF32, {}, twice).is_refused({"'m.b.scale_weight'"}));

  Tensors bytes;
  bytes.fill("m.a.weight", kU8, {4, 8}, kFp8One).set("m.a.weight_scale", kF32, {}, twice);
  EXPECT_TRUE(bytes.read().weights.empty());
  Tensors listed = bytes;
  listed.declared = {.method = "ComfyUI", .settings = R"({"layers": {"a": {"format": "float8_e4m3fn"}}})"};
  expect_values(listed.weight(), {4, 8}, twice);
  // The same byte is a half in E5M2.
  expect_values(bytes.text("m.a.comfy_quant", R"({"format": "float8_e5m2"})").weight(), {4, 8},
                [](std::int64_t) { return 1.0F; });
  EXPECT_TRUE(bytes.text("m.a.comfy_quant", R"({"format": "nvfp4"})").is_refused({"'ComfyUI'", "'nvfp4'"}));
  EXPECT_TRUE(bytes.text("m.a.comfy_quant", "{").is_refused({"'m.a.comfy_quant'"}));
}

TEST(QuantizedNvfp4, ModelOptMultipliesByItsFactorAndCompressedTensorsDivides) {
  const auto scale = [](std::int64_t at) { return static_cast<std::uint8_t>(kFp8One + 8 * at); };
  const auto unscaled = [](std::int64_t at) { return std::ldexp(e2m1_at(at), static_cast<int>(at / 16)); };
  Tensors modelopt(R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})");
  modelopt.set("a.weight", kU8, {2, 16}, some_byte).set("a.weight_scale", kF8E4M3, {2, 2}, scale);
  EXPECT_TRUE(modelopt.is_refused({"'a.weight_scale_2', which is missing"}));
  expect_values(modelopt.list<float>("a.weight_scale_2", kF32, {4}).weight(), {2, 32},
                [&](std::int64_t at) { return unscaled(at) * 4; });

  Tensors packed;
  packed.set("a.weight_packed", kU8, {2, 16}, some_byte).set("a.weight_scale", kF8E4M3, {2, 2}, scale);
  EXPECT_TRUE(packed.list<float>("a.weight_global_scale", kF32, {4, 4}).is_refused({"'a.weight_global_scale'"}));
  packed.list<float>("a.weight_global_scale", kF32, {4}).fill("a.input_global_scale", kF32, {1});
  expect_values(packed.weight(), {2, 32}, [&](std::int64_t at) { return unscaled(at) / 4; });
}

TEST(QuantizedNvfp4, ModelOptsExpertsOfInputsByOutputsHaveTheirPairsAndGroupsDownTheColumns) {
  Tensors tensors(R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})");
  const auto scale = [](std::int64_t at) { return static_cast<std::uint8_t>(kFp8One + 8 * (at % 7)); };
  tensors.set("e.down_proj", kU8, {2, 16, 3}, some_byte).set("e.down_proj_weight_scale", kF8E4M3, {2, 2, 3}, scale);
  tensors.list<float>("e.down_proj_weight_scale_2", kF32, {4});
  EXPECT_EQ(tensors.weight().layout, "ModelOpt, NVFP4, groups of 16");
  expect_values(tensors.weight(), {2, 32, 3}, [](std::int64_t at) {
    const std::int64_t row = at / 3, column = at % 3;
    return 4 * std::ldexp(e2m1_at((row / 2 * 3 + column) * 2 + row % 2), static_cast<int>((row / 16 * 3 + column) % 7));
  });
}

TEST(QuantizedMxfp4, ExpertsRestAsStoredAndAreShownTransposed) {
  Tensors tensors(R"({"quant_method": "mxfp4"})");
  tensors.set("e.down_proj_blocks", kU8, {2, 3, 2, 16}, some_byte);
  EXPECT_TRUE(tensors.is_refused({"'e.down_proj_scales', which is missing"}));
  EXPECT_TRUE(tensors.fill("e.down_proj_scales", kU8, {2, 3, 1}).is_refused({"'e.down_proj_scales'", "[2, 3, 2]"}));
  tensors.set("e.down_proj_scales", kU8, {2, 3, 2},
              [](std::int64_t at) { return static_cast<std::uint8_t>(120 + at); });
  EXPECT_EQ(tensors.weight().weight.name, "e.down_proj");
  EXPECT_EQ(tensors.weight().weight.shape, (Shape{2, 3, 64}));
  expect_values(tensors.weight(), {2, 64, 3}, [](std::int64_t at) {
    const std::int64_t stored = at / 192 * 192 + at % 3 * 64 + at / 3 % 64;
    return std::ldexp(e2m1_at(stored), static_cast<int>(stored / 32 - 7));
  });
}

}  // namespace
}  // namespace headrace::testing

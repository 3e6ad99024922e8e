// Packed integers: compressed-tensors, GPTQ and AWQ.
#include "support/raw_tensors.h"

namespace headrace::testing {
namespace {

using enum DType;

int nibble_at(std::int64_t at) { return some_byte(at / 2) >> (at % 2 * 4) & 15; }
std::int32_t in_turn(std::int64_t at) { return static_cast<std::int32_t>(at % 2); }

// A weight of [8, 64] in two groups.
Tensors packed(const std::string& more = "", int bits = 4) {
  Tensors tensors(R"({"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {
      "a": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32)" +
                  more + R"(}},
      "b": {"weights": {"num_bits": 8, "strategy": "channel"}}}})");
  tensors.set("a.weight_packed", kI32, {8, 2 * std::int64_t{bits}}, some_byte)
      .list<std::int64_t>("a.weight_shape", kI64, {8, 64});
  return tensors.set("a.weight_scale", kF32, {8, bits == 4 ? 2 : 1}, one_more);
}

TEST(QuantizedCompressedTensors, EachLayerGetsTheSchemeThatItsTensorsFit) {
  expect_values(packed().weight(), {8, 64}, [](std::int64_t at) { return one_more(at / 32) * (nibble_at(at) - 8); });
  expect_values(packed("", 8).weight(), {8, 64},
                [](std::int64_t at) { return one_more(at / 64) * (some_byte(at) - 128); });
  EXPECT_TRUE(packed("", 2).is_refused({"'a.weight_packed'", "none of the configuration's widths"}));
  EXPECT_TRUE(packed().fill("a.weight_scale", kF32, {8, 1}).is_refused({"'a.weight_scale'", "needs [8, 2]"}));
  EXPECT_TRUE(packed().without("a.weight_shape").is_refused({"'a.weight_shape', which is missing"}));
  EXPECT_TRUE(packed().list<std::int64_t>("a.weight_shape", kI64, {8, -1}).is_refused({"'a.weight_shape'"}));
  EXPECT_TRUE(packed().fill("a.weight", kF32, {8, 64}).is_refused({"both 'a.weight' and 'a.weight_packed'"}));
}

TEST(QuantizedCompressedTensors, ZeroPointsAndGroupIndexesAreNeededWhereTheSchemeHasThem) {
  Tensors tensors = packed(R"(, "symmetric": false, "actorder": "group")");
  EXPECT_TRUE(tensors.is_refused({"'a.weight_zero_point', which is missing"}));
  EXPECT_TRUE(tensors.fill("a.weight_zero_point", kI32, {2, 2}).is_refused({"'a.weight_zero_point'", "[1, 2]"}));
  EXPECT_TRUE(tensors.set("a.weight_zero_point", kI32, {1, 2}, some_byte).is_refused({"'a.weight_g_idx'"}));
  expect_values(tensors.set("a.weight_g_idx", kI32, {64}, in_turn).weight(), {8, 64}, [](std::int64_t at) {
    return one_more(at / 64 * 2 + at % 2) * (nibble_at(at) - nibble_at(at % 2 * 8 + at / 64));
  });
  EXPECT_EQ(tensors.fill("a.weight_g_idx", kI32, {64}, 0xFF).weight().layout,
            "compressed-tensors, 4 bits, groups of 32, with zero points");
  EXPECT_TRUE(tensors.fill("a.weight_g_idx", kI32, {64}, 1).is_refused({"'a.weight_g_idx' names the group"}));
}

TEST(QuantizedCompressedTensors, WidthsThatCrossWordsMayHaveZeroPointsAndRowsOfAnyLength) {
  // Integer number `index` of a stream whose words are `stride` apart in some_byte, from the word `first` on.
  const auto field = [](std::int64_t first, std::int64_t stride, std::int64_t index, int bits) {
    int value = 0;
    for (std::int64_t at = (index + 1) * bits - 1; at >= index * bits; --at) {
      value = 2 * value + (some_byte((first + at / 32 * stride) * 4 + at % 32 / 8) >> at % 8 & 1);
    }
    return value;
  };
  for (const int bits : {3, 5, 6, 7}) {
    const std::int64_t row_words = (48 * bits + 31) / 32, zero_words = (13 * bits + 31) / 32;
    Tensors tensors;
    tensors.set("a.weight_packed", kI32, {2, 13, row_words}, some_byte)
        .list<std::int64_t>("a.weight_shape", kI64, {2, 13, 48});
    tensors.set("a.weight_scale", kF32, {2, 13, 3}, one_more);
    const auto code = [&](std::int64_t at) { return field(at / 48 * row_words, 1, at % 48, bits); };
    expect_values(tensors.weight(), {2, 13, 48},
                  [&](std::int64_t at) { return one_more(at / 16) * (code(at) - (1 << (bits - 1))); });
    expect_values(tensors.set("a.weight_zero_point", kI32, {2, zero_words, 3}, some_byte).weight(), {2, 13, 48},
                  [&](std::int64_t at) {
                    return one_more(at / 16) *
                           (code(at) - field(at / 624 * zero_words * 3 + at / 16 % 3, 3, at / 48 % 13, bits));
                  });
  }
  // Old versions did not pack them.
  expect_values(packed().fill("a.weight_zero_point", kI8, {8, 2}, 0xFD).weight(), {8, 64},
                [](std::int64_t at) { return one_more(at / 32) * (nibble_at(at) - 5); });
}

TEST(QuantizedCompressedTensors, Int8MayHaveZeroPoints) {
  Tensors tensors;
  tensors.set("a.weight", kI8, {4, 8}, some_byte).set("a.weight_scale", kF32, {4, 1}, one_more);
  expect_values(tensors.fill("a.weight_zero_point", kI8, {4, 1}, 0xFD).weight(), {4, 8},
                [](std::int64_t at) { return one_more(at / 8) * (static_cast<std::int8_t>(some_byte(at)) + 3); });
}

// A weight of 8 outputs and 64 inputs in two groups, whose stored zeros are all 7.
Tensors gptq(const std::string& more = "", const std::string& model_type = "llama", const std::string& layer = "a") {
  Tensors tensors(R"({"quant_method": "gptq", "bits": 4, "group_size": 32)" + more + "}", model_type);
  tensors.set(layer + ".qweight", kI32, {8, 8}, some_byte).fill(layer + ".qzeros", kI32, {2, 1}, 0x77);
  return tensors.set(layer + ".scales", kF32, {2, 8}, one_more);
}

float gptq_value(std::int64_t output, std::int64_t input, std::int64_t group, int zero) {
  return one_more(group * 8 + output) * (nibble_at((input / 8 * 8 + output) * 8 + input % 8) - zero);
}

TEST(QuantizedGptq, TheVersionsDifferInTheirZeros) {
  for (const auto& [format, zero] : {std::pair("gptq", 8), std::pair("gptq_v2", 7)}) {
    expect_values(gptq(R"(, "checkpoint_format": ")" + std::string(format) + '"').weight(), {8, 64},
                  [own = zero](std::int64_t at) { return gptq_value(at / 64, at % 64, at % 64 / 32, own); });
  }
  Tensors undeclared = gptq();
  undeclared.declared.reset();
  EXPECT_TRUE(undeclared.read().weights.empty());
}

TEST(QuantizedGptq, TheIndexesDecideWhetherGroupsAreScattered) {
  const auto in_order = [](std::int64_t at) { return static_cast<std::int32_t>(at / 32); };
  EXPECT_EQ(gptq(R"(, "desc_act": true)").set("a.g_idx", kI32, {64}, in_order).weight().layout,
            "GPTQ, 4 bits, groups of 32");
  expect_values(gptq().set("a.g_idx", kI32, {64}, in_turn).weight(), {8, 64},
                [](std::int64_t at) { return gptq_value(at / 64, at % 64, at % 2, 8); });
  EXPECT_TRUE(gptq(R"(, "desc_act": true)").is_refused({"'a.g_idx', which is missing"}));
  EXPECT_TRUE(gptq().fill("a.g_idx", kI32, {64}, 0xFF).is_refused({"'a.g_idx' names the group -1"}));
  EXPECT_TRUE(gptq().fill("a.g_idx", kI32, {63}).is_refused({"'a.g_idx'", "[64]"}));
}

TEST(QuantizedGptq, ALayerMayHaveAnotherOfTheDeclaredWidths) {
  const auto widened = [](Tensors tensors) {
    return tensors.fill("a.qweight", kI32, {16, 8}).fill("a.qzeros", kI32, {2, 2});
  };
  EXPECT_EQ(widened(gptq(R"(, "dynamic": {"+:a": {"bits": 8}, "-:b": {}})")).weight().layout,
            "GPTQ, 8 bits, groups of 32");
  EXPECT_TRUE(widened(gptq()).is_refused({"'a.scales' has the shape"}));
  EXPECT_TRUE(gptq().fill("a.qzeros", kI32, {1, 1}).is_refused({"'a.qzeros' has the shape [1, 1]"}));
  EXPECT_TRUE(gptq().without("a.scales").is_refused({"quantized as 'gptq'", "'a.scales', which is missing"}));
  EXPECT_TRUE(gptq(R"(, "checkpoint_format": "marlin")").is_refused({"'marlin'"}));
}

TEST(QuantizedGptq, Gpt2GetsItsWeightsWithTheInputsFirst) {
  EXPECT_EQ(gptq("", "gpt2", "h.0.mlp.c_proj").weight().weight.shown_shape(), (Shape{64, 8}));
  EXPECT_EQ(gptq("", "gpt_bigcode", "h.0.mlp.c_proj").weight().weight.shown_shape(), (Shape{8, 64}));
}

TEST(QuantizedAwq, OutputsAreInterleavedAndScaledActivationsAreRefused) {
  for (const char* declaration : {"", R"({"quant_method": "awq", "version": "GEMM", "group_size": 32})"}) {
    Tensors tensors(declaration);
    tensors.set("a.qweight", kI32, {64, 1}, some_byte)
        .fill("a.qzeros", kI32, {2, 1}, 0x33)
        .set("a.scales", kF32, {2, 8}, one_more);
    expect_values(tensors.weight(), {8, 64}, [](std::int64_t at) {
      const std::int64_t output = at / 64, input = at % 64;
      return one_more(input / 32 * 8 + output) * (nibble_at(input * 8 + output / 2 + output % 2 * 4) - 3);
    });
    EXPECT_TRUE(tensors.fill("mlp.act.scales", kF16, {64}).is_refused({"'mlp.act.scales' scales a layer's inputs"}));
  }
}

}  // namespace
}  // namespace headrace::testing

#include <fmt/format.h>

#include "quantized/bitsandbytes_planes.h"
#include "support/raw_tensors.h"

namespace headrace::testing {
namespace {

using enum DType;

const std::string kState = "a.weight.quant_state.bitsandbytes__fp4";

float table_at(std::int64_t code) {
  constexpr float kTwelfths[] = {0, 0.0625, 8, 12, 4, 6, 2, 3};
  return (code < 8 ? kTwelfths[code] : -kTwelfths[code - 8]) / 12;
}

Tensors fp4(std::int64_t rows, std::int64_t columns, bool is_nested) {
  const std::int64_t blocks = (rows * columns + 63) / 64;
  Tensors tensors;
  tensors.set("a.weight", kU8, {(rows * columns + 1) / 2, 1}, some_byte)
      .set("a.weight.quant_map", kF32, {16}, table_at);
  tensors.text(kState,
               fmt::format(R"({{"quant_type": "fp4", "blocksize": 64, "dtype": "float16", "shape": [{}, {}]{}}})", rows,
                           columns, is_nested ? R"(, "nested_blocksize": 256, "nested_offset": 0.5)" : ""));
  if (!is_nested) return tensors.set("a.weight.absmax", kF32, {blocks}, one_more);
  tensors.set("a.weight.absmax", kU8, {blocks}, some_byte).set("a.weight.nested_quant_map", kF32, {256}, one_more);
  return tensors.set("a.weight.nested_absmax", kF32, {(blocks + 255) / 256}, one_more);
}

TEST(QuantizedBitsandbytes, BlocksMayCrossRowsOfAnyLength) {
  // The last has more scales than are computed at once.
  for (const Shape& shape : {Shape{300, 128}, Shape{200, 96}, Shape{5, 10}, Shape{401, 333}}) {
    for (const bool is_nested : {false, true}) {
      expect_values(fp4(shape[0], shape[1], is_nested).weight(), shape, [&](std::int64_t at) {
        const std::int64_t block = at / 64;
        const float scale = is_nested ? one_more(some_byte(block)) * one_more(block / 256) + 0.5F : one_more(block);
        return table_at(some_byte(at / 2) >> (at % 2 == 0 ? 4 : 0) & 15) * scale;
      });
    }
  }
}

TEST(QuantizedBitsandbytes, CodesMayBeLabelledAsAnyTypeAndPlainScalesAreReadInPlace) {
  Tensors tensors = fp4(4, 64, false);
  const QuantizedWeight weight = tensors.set("a.weight", kBF16, {64, 1}, some_byte).weight();
  EXPECT_EQ(weight.weight.shape, (Shape{4, 64}));
  EXPECT_EQ(weight.weight.parts.at(0).planes.at(1).source, tensors.by_name.at("a.weight.absmax").extent.source);
  EXPECT_EQ(tensors.read().original_dtype, kF16);
}

TEST(QuantizedBitsandbytes, EachTensorIsNamedIfItIsMissingOrMisshapen) {
  const Tensors whole = fp4(4, 64, true);
  for (const char* name :
       {"a.weight.absmax", "a.weight.quant_map", "a.weight.nested_absmax", "a.weight.nested_quant_map"}) {
    EXPECT_TRUE(whole.without(name).is_refused({"quantized as 'bitsandbytes'", name, "missing"}));
    EXPECT_TRUE(Tensors(whole).fill(name, whole.by_name.at(name).format.dtype, {3}).is_refused({name, "[3]"}));
  }
  EXPECT_TRUE(whole.without(kState).is_refused({"'a.weight.quant_state.", "missing"}));
  EXPECT_TRUE(
      Tensors(whole).set("a.weight.quant_map", kF32, {16}, one_more).is_refused({"'a.weight.quant_map' is a table"}));
  EXPECT_TRUE(Tensors(whole).text(kState, R"({"quant_type": "af4"})").is_refused({"'af4'"}));
  for (const std::string shape : {"[4, 65]", "[256]", "[-4, -64]", "[4294967296, 4294967296]", "null"}) {
    EXPECT_TRUE(Tensors(whole).text(kState, R"({"quant_type": "fp4", "shape": )" + shape + "}").is_refused({kState}));
  }
}

TEST(QuantizedBitsandbytes, Int8IsReadOnlyInRows) {
  Tensors tensors(R"({"load_in_8bit": true})");
  EXPECT_TRUE(tensors.set("a.weight", kI8, {4, 8}, some_byte).is_refused({"'a.SCB', which is missing"}));
  tensors.set("a.SCB", kF32, {4}, one_more).fill("a.weight_format", kU8, {});
  expect_values(tensors.weight(), {4, 8},
                [](std::int64_t at) { return static_cast<std::int8_t>(some_byte(at)) * one_more(at / 8) / 127; });
  EXPECT_TRUE(tensors.fill("a.weight_format", kU8, {}, 2).is_refused({"'a.weight_format'"}));
}

TEST(QuantizedBitsandbytes, ComputedScalesAreCachedWhereTheirStoredOnesAre) {
  struct HalfCached : WeightSource {
    void read_at_least(std::uint64_t, std::span<std::byte>, std::size_t, Transfer) const override { FAIL(); }
    bool is_cached(std::uint64_t offset, std::uint64_t bytes) const override { return offset + bytes <= 40; }
  };
  // Ten of the twenty blocks are cached, and each has two groups.
  const Extent scales = quantized::scales_of_groups({{std::make_shared<HalfCached>(), 0, 80}, 64}, 1280, 32);
  EXPECT_TRUE(scales.source->is_cached(0, 80));
  EXPECT_FALSE(scales.source->is_cached(0, 81));
}

}  // namespace
}  // namespace headrace::testing

// GGUF's block types, on every SIMD target.
#include <bit>

#include "kernels/block_reference.h"
#include "kernels/block_tables.h"
#include "kernels/dot_instructions.h"
#include "kernels/every_target.h"
#include "kernels/rounded_matrix.h"
#include "kernels/split.h"

namespace headrace::testing {
namespace {

class Blocks : public OnEveryTarget {};

class IntegerProducts : public OnEveryTarget {};

bool has_no_vectors(std::int64_t target) { return target == HWY_SCALAR || target == HWY_EMU128; }

std::vector<std::int64_t> targets_with_vectors() {
  std::vector<std::int64_t> targets = distinct_targets();
  std::erase_if(targets, has_no_vectors);
  return targets;
}

const auto kTargetName = [](const auto& test) { return hwy::TargetName(test.param); };
INSTANTIATE_TEST_SUITE_P(Every, Blocks, ::testing::ValuesIn(distinct_targets()), kTargetName);
INSTANTIATE_TEST_SUITE_P(Every, IntegerProducts, ::testing::ValuesIn(targets_with_vectors()), kTargetName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(IntegerProducts);

// Made with and without the processor's dot instruction, which must agree. The output's rows have gaps between them.
std::vector<float> rounded_product(std::span<const float> x, const std::vector<EncodedRows>& parts, int threads = 1) {
  const std::int64_t columns = parts[0].columns;
  const auto rows = static_cast<std::int64_t>(x.size()) / columns;
  std::int64_t outputs = 0;
  for (const EncodedRows& part : parts) outputs += part.rows;
  std::vector<float> results[2];
  for (const bool allowed : {false, true}) {
    simd::allow_dot_instructions(allowed);
    std::vector<float> y(rows * (outputs + 1));
    multiply_add(RoundedMatrix({x.data(), rows, columns, columns}, threads), parts,
                 {y.data(), rows, outputs, outputs + 1}, threads);
    for (std::int64_t row = 0; row < rows; ++row) {
      const float* const first = &y[row * (outputs + 1)];
      results[allowed].insert(results[allowed].end(), first, first + outputs);
      EXPECT_EQ(first[outputs], 0);
    }
  }
  const auto same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  EXPECT_TRUE(std::ranges::equal(results[0], results[1], same));
  return results[1];
}

std::vector<double> expected_product(const std::vector<float>& x, const RandomBlocks& weight) {
  return reference_product(x, weight.values, weight.columns, weight.rows, {1, weight.columns});
}

// More than one strip of activations, and no whole number of them if the type allows.
std::int64_t odd_columns(const BlockLayout& layout) { return layout.values == 32 ? 352 : 512; }

TEST_P(Blocks, DecodeToTheBitsOfTheirDefinitions) {
  constexpr std::uint16_t kOddScales[] = {0, 0x8000, 1, 0x83FF, 0x400, 0x7BFF, 0x7C00, 0xFC00, 0x7E00};
  for (const BlockLayout& layout : kBlockLayouts) {
    RandomBlocks weight(layout, 32, 256);
    for (std::size_t block = 0; block < std::size(kOddScales); ++block) {
      for (const int offset : scale_offsets(layout.type)) {
        std::memcpy(&weight.bytes[block * layout.bytes + offset], &kOddScales[block], 2);
      }
    }
    if (layout.type == BlockType::kMxfp4) {
      for (int exponent = 0; exponent < 256; ++exponent) weight.bytes[exponent * layout.bytes] = std::byte(exponent);
    }
    weight.find_values();
    const Guarded stored(weight.bytes);
    std::vector<float> values(weight.values.size());
    codec_of(weight.format()).convert(weight.at(stored.data), values.data(), {DType::kF32}, 2, Overflow::kAsPyTorch);
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (std::isnan(values[i]) && std::isnan(weight.values[i])) continue;
      ASSERT_EQ(std::bit_cast<std::uint64_t>(double{values[i]}), std::bit_cast<std::uint64_t>(weight.values[i]))
          << layout.name << " at " << i;
    }
  }
}

TEST_P(Blocks, MultiplyExactlyBothWaysFromInsideABlock) {
  for (const BlockLayout& layout : kBlockLayouts) {
    const RandomBlocks weight(layout, 27, 512);
    const Guarded stored(weight.bytes);
    const EncodedRows part = weight.at(stored.data).with_columns(45, 400);
    for (const bool out_in : {true, false}) {
      const std::int64_t inputs = out_in ? 400 : 27;
      const std::int64_t outputs = out_in ? 27 : 400;
      const std::vector<float> x = random_floats(2 * inputs, 2);
      std::vector<float> y(2 * outputs);
      multiply_add({x.data(), 2, inputs, inputs}, {&part, 1}, out_in ? Orientation::kOutIn : Orientation::kInOut,
                   {y.data(), 2, outputs, outputs}, 2);
      const Shape strides = out_in ? Shape{1, 512} : Shape{512, 1};
      EXPECT_LT(relative_difference(y, reference_product(x, weight.values, inputs, outputs, strides, 45)), 1e-5)
          << layout.name;
    }
  }
}

TEST_P(IntegerProducts, EqualExactOnesOfTheRoundedActivations) {
  for (const BlockLayout& layout : kBlockLayouts) {
    for (const std::int64_t rows : {3, 37}) {
      const RandomBlocks weight(layout, rows, odd_columns(layout));
      const Guarded stored(weight.bytes);
      for (const std::int64_t x_rows : {1, 7}) {
        std::vector<float> x = random_floats(x_rows * weight.columns, 2);
        for (std::size_t i = 0; i < x.size(); ++i) x[i] *= static_cast<float>(i / 32 % 5);
        const std::vector<float> y = rounded_product(x, {weight.at(stored.data)});
        EXPECT_LT(relative_difference(y, expected_product(rounded_to_8_bits(x), weight)), 1e-5) << layout.name;
      }
    }
  }
}

TEST_P(IntegerProducts, DoNotOverflowWithTheLargestCodes) {
  for (const BlockLayout& layout : kBlockLayouts) {
    for (const std::uint8_t codes : {0x00, 0x77, 0x7F, 0x80, 0xFF}) {
      RandomBlocks weight(layout, 1, 256);
      std::ranges::fill(weight.bytes, std::byte{codes});
      for (std::size_t at = 0; at < weight.bytes.size(); at += layout.bytes) {
        for (const int offset : scale_offsets(layout.type)) weight.bytes[at + offset + 1] = std::byte{0x3C};
        if (layout.type == BlockType::kMxfp4) weight.bytes[at] = std::byte{127};
      }
      weight.find_values();
      std::vector<float> x(512, 1);
      std::fill_n(x.begin(), 256, -1);
      const std::vector<double> expected = expected_product(x, weight);
      EXPECT_LE(largest_difference(rounded_product(x, {weight.at(weight.bytes.data())}), expected),
                1e-5 * std::abs(expected[0]))
          << layout.name << " full of " << int{codes};
    }
  }
}

TEST_P(IntegerProducts, GiveARowTheSameBitsWhateverTheOtherRowsTheThreadsAndTheCuts) {
  constexpr std::int64_t kRows = 139;
  for (const BlockLayout& layout : kBlockLayouts) {
    const RandomBlocks weight(layout, 70, odd_columns(layout));
    const EncodedRows whole = weight.at(weight.bytes.data());
    const std::vector<EncodedRows> cut{whole.with_rows(0, 5), whole.with_rows(5, 46), whole.with_rows(51, 19)};
    const std::vector<float> x = random_floats(kRows * weight.columns, 3);
    const std::vector<float> all = rounded_product(x, {whole});
    EXPECT_EQ(rounded_product(x, cut, 2), all) << layout.name;
    for (const std::int64_t rows : {1, 2, 3, 4, 5, 32}) {
      const std::vector<float> last = rounded_product(std::span(x).last(rows * weight.columns), cut, 2);
      EXPECT_TRUE(std::ranges::equal(last, std::span(all).last(last.size()))) << layout.name << " with " << rows;
    }
  }
}

TEST_P(IntegerProducts, PassOnActivationsThatAreNotFiniteToTheirRowAlone) {
  for (const BlockLayout& layout : kBlockLayouts) {
    const RandomBlocks weight(layout, 5, 256);
    std::vector<float> x = random_floats(4 * 256, 4);
    x[7] = std::nanf("");
    x[256 + 255] = -std::numeric_limits<float>::infinity();
    std::fill_n(&x[2 * 256], 256, 1e-42F);
    x[3 * 256] = 1e30F;
    const std::vector<float> y = rounded_product(x, {weight.at(weight.bytes.data())});
    for (std::size_t i = 0; i < y.size(); ++i) EXPECT_EQ(std::isfinite(y[i]), i >= 10) << layout.name << " at " << i;
    EXPECT_FALSE(std::isfinite(rounded_product(std::span(x).first(256), {weight.at(weight.bytes.data())})[0]));
  }
}

TEST_P(Blocks, EachPartOfAMixedWeightGetsTheActivationsThatItTakes) {
  const RandomBlocks first(layout_of(BlockType::kQ4K), 21, 256);
  const RandomRows second({DType::kBF16}, 9, 256, 2);
  const RandomBlocks third(layout_of(BlockType::kQ80), 40, 256);
  const std::vector<EncodedRows> parts{first.at(first.bytes.data()),
                                       encoded_rows(second.bytes.data(), {DType::kBF16}, 9, 256),
                                       third.at(third.bytes.data())};
  const std::vector<float> x = random_floats(256, 5);
  const std::vector<float> taken = has_no_vectors(GetParam()) ? x : rounded_to_8_bits(x);
  std::vector<double> expected = expected_product(taken, first);
  for (const double value : reference_product(x, second.values, 256, 9, {1, 256})) expected.push_back(value);
  for (const double value : expected_product(taken, third)) expected.push_back(value);
  EXPECT_LT(relative_difference(rounded_product(x, parts), expected), 1e-5);
}

TEST(SharedWork, CoversEachIndexOnceInWholeSteps) {
  for (const std::int64_t count : {1, 33, 1000, 4099}) {
    for (const int threads : {1, 2, 5}) {
      std::vector<int> visits(count);
      share_between_threads(count, 32, 1 << 30, threads, [&](std::int64_t begin, std::int64_t end) {
        EXPECT_EQ(begin % 32, 0);
        for (std::int64_t index = begin; index < end; ++index) ++visits[index];
      });
      EXPECT_EQ(visits, std::vector(count, 1));
    }
  }
}

}  // namespace
}  // namespace headrace::testing

// The grouped and transposed formats, on every SIMD target.
#include "headrace/error.h"
#include "headrace/internal/formats.h"
#include "kernels/block_reference.h"
#include "kernels/dot_instructions.h"
#include "kernels/grouped_reference.h"
#include "kernels/rounded_matrix.h"

namespace headrace::testing {
namespace {

using enum Codes;
using enum DType;
using enum Packing;
constexpr std::int64_t kAll = kWholeDimension;

struct Case {
  RandomPlanes weight;
  Orientation orientation;
  bool rounds;  // It should have an integer product.
};

// The sizes leave partial groups, tiles, strips and blocks at the edges.
std::deque<Case>& cases() {
  static std::deque<Case> all;
  if (!all.empty()) return all;
  const auto grouped = [&](bool rounds, const GroupedLayout& layout, std::int64_t columns = 352) {
    all.emplace_back(Case{{layout, 53, columns}, Orientation::kOutIn, rounds});
  };
  grouped(false, {kFloat8E4M3, 8, kF32, 16, 128}, 300);
  grouped(false, {kFloat8E4M3, 8, kF8E8M0, 32, 32});
  grouped(false, {kFloat8E5M2, 8, kF32, kAll, kAll});
  grouped(false, {kFloat8E4M3, 8, kBF16, 1, kAll}, 77);
  grouped(false, {kFloat8E4M3, 8, kF16, 1, 64});
  grouped(true, {kInt8, 8, kF32, 1, kAll, Zeros::kNone, Factor::kOver127});
  grouped(true, {kInt8, 8, kBF16, 1, 128, Zeros::kInt8});
  grouped(true, {kInt8, 8, kF16, 5, 96}, 3200);
  grouped(true, {kInt8, 8, kF32, kAll, kAll, Zeros::kInt8});
  grouped(true, {kPacked, 4, kBF16, 1, 128});
  grouped(true, {kPacked, 4, kF16, 1, 32, Zeros::kPacked}, 1120);
  grouped(true, {kPacked, 8, kF32, 1, 64, Zeros::kPacked});
  grouped(true, {kPacked, 8, kF16, 1, kAll});
  // Rows of 4 KiB are copied on their way to the product.
  grouped(true, {kInt8, 8, kBF16}, 4096);
  grouped(true, {kPacked, 4, kF16, 1, 128, Zeros::kPacked}, 8192);
  grouped(false, {kPacked, 2, kF16, 1, 16, Zeros::kPacked}, 1100);
  grouped(false, {kPacked, 3, kF32, 1, 32});
  grouped(false, {kPacked, 4, kF32, 1, 20}, 75);
  grouped(false, {kPacked, 4, kBF16, 1, kAll, Zeros::kPacked, Factor::kNone, 11});
  grouped(false, {kPacked, 4, kF16, 1, kAll, Zeros::kNone, Factor::kNone, 3});
  grouped(false, {kPacked, 8, kF32, 1, kAll, Zeros::kPacked, Factor::kNone, 5}, 96);
  grouped(true, {kE2M1, 4, kF8E8M0, 1, 32});
  grouped(true, {kE2M1, 4, kF8E4M3, 1, 16, Zeros::kNone, Factor::kDivisor});
  grouped(true, {kE2M1, 4, kF8E4M3, 1, 16, Zeros::kNone, Factor::kMultiplier}, 768);
  grouped(true, {kNormalFloat4, 4, kF32, 1, 64}, 320);
  grouped(true, {kFloat4, 4, kF32, 1, 32});
  grouped(false, {kNormalFloat4, 4, kF32, 1, 1}, 37);
  const auto transposed = [&](bool rounds, const TransposedLayout& layout, std::int64_t columns,
                              std::int64_t rows = 288) {
    all.emplace_back(Case{{layout, rows, columns}, Orientation::kInOut, rounds});
  };
  transposed(true, {kGptq, 4, kF16, 128}, 616, 672);
  transposed(true, {kGptqV2, 4, kF32, 32}, 24);
  transposed(true, {kGptq, 8, kBF16, kAll}, 140);
  transposed(false, {kGptq, 2, kF16, 16}, 48);
  transposed(false, {kGptq, 3, kF16, 64}, 64);
  transposed(false, {kGptq, 4, kF16, 16, 0, false}, 1040, 40);
  transposed(false, {kGptq, 4, kF16, kAll, 9}, 152);
  transposed(false, {kGptqV2, 8, kBF16, kAll, 3}, 28);
  transposed(false, {kGptq, 2, kF32, kAll, 250}, 272);
  transposed(false, {kGptqV2, 3, kF16, kAll, 3}, 32);
  transposed(true, {kAwq, 4, kF16, 128}, 616, 672);
  transposed(true, {kAwq, 4, kF32, 32}, 136);
  transposed(true, {kAwq, 4, kBF16, 96}, 8);
  transposed(false, {kAwq, 4, kF16, 16, 0, false}, 24, 45);
  const auto usual = [&](bool rounds, const auto& layout, std::int64_t rows, std::int64_t columns,
                         Orientation orientation) {
    all.emplace_back(Case{{layout, rows, columns, Contents::kUsual}, orientation, rounds});
  };
  usual(true, GroupedLayout{kE2M1, 4, kF8E4M3, 1, 16}, 53, 768, Orientation::kOutIn);
  usual(false, TransposedLayout{kGptq, 4, kF16, kAll, 9}, 288, 280, Orientation::kInOut);
  usual(false, TransposedLayout{kGptqV2, 4, kF32, kAll, 2}, 64, 136, Orientation::kInOut);
  const auto beside = [&](bool rounds, const TransposedLayout& left, const TransposedLayout& right) {
    all.emplace_back(Case{{{left, 160, 88}, {right, 160, 88}}, Orientation::kInOut, rounds});
  };
  beside(true, {kAwq, 4, kF16, 32}, {kAwq, 4, kF32, 64});
  beside(false, {kGptq, 4, kF16, kAll, 3}, {kGptq, 8, kF16, 32});
  return all;
}

class Grouped : public OnEveryTarget {};
INSTANTIATE_TEST_SUITE_P(Every, Grouped, ::testing::ValuesIn(distinct_targets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

std::vector<float> product(std::span<const float> x, std::span<const EncodedRows> parts, Orientation orientation,
                           bool rounds, int threads = 1) {
  std::int64_t weight_rows = 0;
  for (const EncodedRows& part : parts) weight_rows += part.rows;
  const bool out_in = orientation == Orientation::kOutIn;
  const std::int64_t inputs = out_in ? parts[0].columns : weight_rows;
  const std::int64_t outputs = out_in ? weight_rows : parts[0].columns;
  const ConstMatrix in{x.data(), std::ssize(x) / inputs, inputs, inputs};
  std::vector<float> y(in.rows * outputs);
  const Matrix out{y.data(), in.rows, outputs, outputs};
  if (!rounds) {
    multiply_add(in, parts, orientation, out, threads);
  } else if (out_in) {
    multiply_add(RoundedMatrix(in, threads, parts[0].codec->integer_inputs().evens_first), parts, out, threads);
  } else {
    multiply_add_rounding(in, parts, out, threads);
  }
  return y;
}

TEST_P(Grouped, DecodeAnyBlockToItsDefinition) {
  for (Case& each : cases()) {
    RandomPlanes& weight = each.weight;
    for (const std::int64_t first : {0, 3, 35}) {
      const std::int64_t columns = weight.columns - first % weight.columns - first % 2;
      const EncodedRows block =
          weight.guarded().with_rows(first, weight.rows - first).with_columns(first % weight.columns, columns);
      std::vector<float> values(block.rows * columns);
      block.codec->convert(block, values.data(), {kF32}, 2, Overflow::kAsPyTorch);
      for (std::int64_t at = 0; at < std::ssize(values); ++at) {
        const double expected =
            weight.values[(first + at / columns) * weight.columns + block.first_column + at % columns];
        if (std::abs(values[at] - expected) <= 2e-7 * std::abs(expected)) continue;
        FAIL() << encoding_of(weight.format).name << " has " << values[at] << " for " << expected << " at " << at;
      }
    }
  }
}

TEST_P(Grouped, MultiplyExactlyBothWays) {
  for (Case& each : cases()) {
    RandomPlanes& weight = each.weight;
    for (const auto& [skipped, x_rows] : {std::pair{0, 4}, {0, 1}, {3, 1}}) {
      const std::int64_t rows = weight.rows - 1;
      const std::int64_t columns = weight.columns - skipped;
      const EncodedRows part = weight.guarded().with_rows(1, rows).with_columns(skipped, columns);
      for (const bool out_in : {true, false}) {
        const std::vector<float> x = random_floats(x_rows * (out_in ? columns : rows), 2);
        const std::vector<float> y =
            product(x, {&part, 1}, out_in ? Orientation::kOutIn : Orientation::kInOut, false, 2);
        const std::vector<double> expected =
            reference_product(x, weight.values, out_in ? columns : rows, out_in ? rows : columns,
                              out_in ? Shape{1, weight.columns} : Shape{weight.columns, 1}, weight.columns + skipped);
        EXPECT_LT(relative_difference(y, expected), 1e-5) << encoding_of(weight.format).name;
      }
    }
  }
}

TEST_P(Grouped, AWholeTransposedWeightMultipliesExactlyWhateverTheThreadsAndTheCuts) {
  for (auto& [weight, orientation, rounds] : cases()) {
    if (orientation != Orientation::kInOut || weight.rows % 32 != 0) continue;
    const EncodedRows all = weight.guarded();
    const EncodedRows parts[] = {all.with_rows(0, 32), all.with_rows(32, weight.rows - 32)};
    const std::vector<float> x = random_floats(5 * weight.rows, 4);
    for (const std::span<const float> rows : {std::span(x), std::span(x).first(weight.rows)}) {
      const std::vector<float> y = product(rows, {&all, 1}, orientation, false);
      const std::vector<double> expected = reference_product({rows.begin(), rows.end()}, weight.values, weight.rows,
                                                             weight.columns, Shape{weight.columns, 1});
      EXPECT_LT(relative_difference(y, expected), 1e-5) << encoding_of(weight.format).name;
      EXPECT_EQ(product(rows, parts, orientation, false, 3), y) << encoding_of(weight.format).name;
    }
  }
}

TEST_P(Grouped, IntegerProductsEqualExactOnesOfTheRoundedActivations) {
  for (auto& [weight, orientation, rounds] : cases()) {
    const std::string& name = encoding_of(weight.format).name;
    ASSERT_EQ(weight.format.codec->has_integer_product(), rounds) << name;
    if (!takes_rounded(*weight.format.codec, orientation)) continue;
    const bool out_in = orientation == Orientation::kOutIn;
    const std::int64_t inputs = out_in ? weight.columns : weight.rows;
    const EncodedRows all = weight.guarded();
    for (const std::int64_t x_rows : {1, 3, 7}) {
      const std::vector<float> x = random_floats(x_rows * inputs, 2);
      simd::allow_dot_instructions(false);
      const std::vector<float> without = product(x, {&all, 1}, orientation, true);
      simd::allow_dot_instructions(true);
      EXPECT_EQ(product(x, {&all, 1}, orientation, true), without) << name;
      const std::vector<double> expected =
          reference_product(rounded_to_8_bits(x), weight.values, inputs, weight.rows + weight.columns - inputs,
                            out_in ? Shape{1, weight.columns} : Shape{weight.columns, 1});
      // The tables of bitsandbytes are rounded to 14 bits.
      const bool has_table = name.find("NF4") != std::string::npos || name.find("FP4") != std::string::npos;
      EXPECT_LT(relative_difference(without, expected), has_table ? 2e-4 : 1e-5) << name;
    }
  }
}

TEST_P(Grouped, AnOutputHasTheSameBitsWhateverTheThreadsAndTheCuts) {
  for (auto& [weight, orientation, has_integers] : cases()) {
    const std::int64_t inputs = orientation == Orientation::kOutIn ? weight.columns : weight.rows;
    const EncodedRows all = weight.guarded();
    const std::int64_t step = std::max<std::int64_t>(32, encoding_of(weight.format).row_step());
    const std::int64_t cut = orientation == Orientation::kOutIn ? 19 : step;
    const EncodedRows parts[] = {all.with_rows(0, cut), all.with_rows(cut, weight.rows - cut)};
    const std::vector<float> x = random_floats(133 * inputs, 3);
    const std::span few = std::span(x).first(5 * inputs);
    EXPECT_EQ(product(few, parts, orientation, false, 3), product(few, {&all, 1}, orientation, false))
        << encoding_of(weight.format).name;
    if (!takes_rounded(*weight.format.codec, orientation)) continue;
    const std::vector<float> together = product(x, parts, orientation, true, 3);
    const std::int64_t outputs = std::ssize(together) / 133;
    for (const std::int64_t row : {0, 66, 132}) {
      EXPECT_TRUE(std::ranges::equal(
          product(std::span(x).subspan(row * inputs, inputs), {&all, 1}, orientation, true, 1 + row % 5),
          std::span(together).subspan(row * outputs, outputs)))
          << encoding_of(weight.format).name;
    }
  }
}

TEST_P(Grouped, AScaleThatIsNotANumberShowsInItsOutputAlone) {
  for (const DType scale : {kF8E8M0, kF8E4M3}) {
    RandomPlanes weight(GroupedLayout{kE2M1, 4, scale, 1, 32}, 3, 64);
    weight.planes[1][3] = std::byte{0xFF};
    const EncodedRows all = weight.guarded();
    for (const bool rounds : {false, true}) {
      const std::vector<float> y = product(random_floats(64, 1), {&all, 1}, Orientation::kOutIn, rounds);
      EXPECT_TRUE(std::isfinite(y[0]) && std::isnan(y[1]) && std::isfinite(y[2]));
    }
  }
}

TEST(GroupedFormats, PassBetweenProcessesByName) {
  for (const Case& each : cases()) EXPECT_EQ(format_named(encoding_of(each.weight.format).name), each.weight.format);
  for (const char* name :
       {"4-bit UINT 1 x 0 F16", "9-bit UINT 1 x 32 F16", "8-bit AWQ 128 F16", "4-bit GPTQ 128 F16 beside"}) {
    EXPECT_THROW(format_named(name), ArgumentError) << name;
  }
}

TEST(GroupedFormats, RefuseLayoutsThatNoCodecReads) {
  EXPECT_THROW(grouped_format({kPacked, 3, kF16, 1, 32, Zeros::kPacked}), ArgumentError);
  EXPECT_THROW(grouped_format({kE2M1, 4, kI32, 1, 32}), ArgumentError);
  EXPECT_THROW(transposed_format({kGptq, 5}), ArgumentError);
  EXPECT_THROW(side_by_side_format(transposed_format({}), grouped_format({})), ArgumentError);
}

}  // namespace
}  // namespace headrace::testing

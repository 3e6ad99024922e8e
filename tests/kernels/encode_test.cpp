// Writing blocks, on every SIMD target. Their values are read back with none of the kernels' code.
#include <cmath>
#include <limits>
#include <random>

#include "headrace/internal/quantizing.h"
#include "kernels/block_reference.h"
#include "kernels/block_tables.h"
#include "kernels/every_target.h"

namespace headrace::testing {
namespace {

class BlockEncoding : public OnEveryTarget {};
INSTANTIATE_TEST_SUITE_P(Every, BlockEncoding, ::testing::ValuesIn(distinct_targets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

struct Written {
  BlockType type;
  int group;  // The values that share a scale.
  int steps;  // From the lowest code to the highest, or from zero to the furthest.
  bool has_offset;
};
constexpr Written kWritten[] = {{BlockType::kQ41, 32, 15, true},   {BlockType::kQ51, 32, 31, true},
                                {BlockType::kQ80, 32, 127, false}, {BlockType::kQ4K, 32, 15, true},
                                {BlockType::kQ5K, 32, 31, true},   {BlockType::kQ6K, 16, 31, false}};

std::vector<float> normal_values(std::size_t count, float deviation) {
  std::mt19937 generator(7);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator) * deviation;
  return values;
}

std::vector<std::uint8_t> encoded(BlockType type, std::span<const float> row) {
  std::vector<std::uint8_t> bytes(stored_row_bytes(block_format(type), std::ssize(row)));
  EXPECT_EQ(codec_of(block_format(type)).encode(row, bytes.data(), Overflow::kClamp), 0);
  return bytes;
}

// The root of the mean square.
double error_of(BlockType type, const std::vector<float>& row) {
  const std::vector<std::uint8_t> bytes = encoded(type, row);
  const BlockLayout& layout = layout_of(type);
  double sum = 0;
  for (int i = 0; i < std::ssize(row); ++i) {
    const double value = value_in_block(type, bytes.data() + i / layout.values * layout.bytes, i % layout.values);
    sum += std::pow(value - row[i], 2);
  }
  return std::sqrt(sum / static_cast<double>(row.size()));
}

// With scales of unlimited precision that span each group's range, and no search.
double error_of_plain_rounding(const Written& written, const std::vector<float>& row) {
  double sum = 0;
  for (std::size_t first = 0; first < row.size(); first += written.group) {
    const auto group = std::span(row).subspan(first, written.group);
    const auto [least, greatest] = std::ranges::minmax(group);
    const double offset = written.has_offset ? least : 0;
    const double step = (written.has_offset ? greatest - offset : std::max(greatest, -least)) / written.steps;
    for (const float value : group) sum += std::pow(std::remainder(value - offset, step), 2);
  }
  return std::sqrt(sum / static_cast<double>(row.size()));
}

TEST_P(BlockEncoding, TheSearchBeatsPlainRoundingAtAnyMagnitude) {
  for (const Written& written : kWritten) {
    for (const float deviation : {0.02F, 1.0F, 10000.0F}) {
      const std::vector<float> row = normal_values(8192, deviation);
      EXPECT_LT(error_of(written.type, row), 0.97 * error_of_plain_rounding(written, row))
          << layout_of(written.type).name << " " << deviation;
    }
  }
}

TEST_P(BlockEncoding, ABlockDependsOnItsOwnValuesAlone) {
  const std::vector<float> row = normal_values(768, 1);
  for (const Written& written : kWritten) {
    const std::size_t length = layout_of(written.type).values;
    std::vector<std::uint8_t> apart;
    for (std::size_t first = 0; first < row.size(); first += length) {
      std::ranges::copy(encoded(written.type, std::span(row).subspan(first, length)), std::back_inserter(apart));
    }
    EXPECT_EQ(encoded(written.type, row), apart) << layout_of(written.type).name;
  }
}

TEST_P(BlockEncoding, ZerosConstantsAndTinyValuesComeBack) {
  for (const Written& written : kWritten) {
    SCOPED_TRACE(layout_of(written.type).name);
    EXPECT_EQ(error_of(written.type, std::vector<float>(256)), 0);
    for (const float constant : {1.0F, -3.0F, 65504.0F, -65504.0F}) {
      EXPECT_LT(error_of(written.type, std::vector<float>(256, constant)), 2e-3 * std::abs(constant));
    }
    // The smallest step is 2^-24.
    for (const float deviation : {1e-4F, 1e-5F, 1e-6F, 1e-8F, 1e-20F, 1e-42F}) {
      const std::vector<float> row = normal_values(1024, deviation);
      EXPECT_LT(error_of(written.type, row), 1.2 * error_of_plain_rounding(written, row) + 0x1p-25) << deviation;
    }
  }
}

TEST_P(BlockEncoding, WhatNoBlockHoldsIsRefused) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const Written& written : kWritten) {
    for (const float value : {kInfinity, -kInfinity, std::numeric_limits<float>::quiet_NaN(), 65505.0F, -1e30F}) {
      std::vector<float> row = normal_values(768, 1);
      row.back() = value;
      EXPECT_THROW(encoded(written.type, row), UnquantizableValue);
    }
    EXPECT_THROW(encoded(written.type, normal_values(48, 1)), ArgumentError);
  }
  EXPECT_THROW(encoded(BlockType::kQ2K, normal_values(256, 1)), ArgumentError);
}

}  // namespace
}  // namespace headrace::testing

#include "headrace/kernels.h"

#include <gtest/gtest.h>

#include <set>

#include "base/parallel.h"
#include "headrace/error.h"
#include "headrace/internal/codec.h"
#include "kernels/every_target.h"
#include "kernels/relay.h"
#include "kernels/stored_matrix.h"
#include "support/errors.h"
#include "support/reference.h"

namespace headrace::testing {
namespace {

class Kernels : public OnEveryTarget {};

INSTANTIATE_TEST_SUITE_P(Every, Kernels, ::testing::ValuesIn(distinct_targets()),
                         [](const auto& test) { return hwy::TargetName(test.param); });

std::vector<StorageFormat> all_formats() {
  std::vector<StorageFormat> formats{{DType::kF8E4M3, true}, {DType::kF8E5M2, true}};
  for (const DType dtype : kKernelTypes) formats.push_back({dtype});
  return formats;
}

std::vector<std::byte> every_code(DType dtype) {
  std::vector<std::byte> bytes;
  for (std::uint32_t code = 0; code < 1U << element_bits(dtype); ++code) {
    for (int i = 0; i < element_bytes(dtype); ++i) bytes.push_back(static_cast<std::byte>(code >> (8 * i)));
  }
  return bytes;
}

bool same(double a, double b) { return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b); }

constexpr DType kNarrowTypes[] = {DType::kBF16, DType::kF16, DType::kF8E4M3, DType::kF8E5M2};

TEST_P(Kernels, WidenEveryCode) {
  for (const DType dtype : kNarrowTypes) {
    const Guarded codes(every_code(dtype));
    std::vector<float> wide(1U << element_bits(dtype));
    cast(codes.data, dtype, wide.data(), DType::kF32, wide.size(), 2);
    for (std::uint32_t code = 0; code < wide.size(); ++code) {
      ASSERT_TRUE(same(wide[code], value_of_code(code, dtype))) << dtype_name(dtype) << " code " << code;
    }
  }
}

TEST_P(Kernels, NarrowToTheNearestAndTiesToEven) {
  for (const DType dtype : kNarrowTypes) {
    std::vector<float> inputs;
    std::vector<double> expected;
    for (std::uint32_t code = 0; std::isfinite(value_of_code(code + 1, dtype)); ++code) {
      const auto low = static_cast<float>(value_of_code(code, dtype));
      const auto high = static_cast<float>(value_of_code(code + 1, dtype));
      const auto middle = static_cast<float>((double{low} + high) / 2);
      for (const float sign : {1.0F, -1.0F}) {
        for (const float input : {low, std::nextafter(middle, low), middle, std::nextafter(middle, high)}) {
          inputs.push_back(sign * input);
          expected.push_back(sign * (input < middle || (input == middle && code % 2 == 0) ? low : high));
        }
      }
    }
    std::vector<std::byte> narrow(inputs.size() * element_bytes(dtype));
    cast(inputs.data(), DType::kF32, narrow.data(), dtype, inputs.size(), 2);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      ASSERT_TRUE(same(value_at(narrow.data(), dtype, i), expected[i])) << dtype_name(dtype) << " of " << inputs[i];
    }
  }
}

TEST_P(Kernels, CastBetweenEveryPairAtOddSizes) {
  for (const DType from : kKernelTypes) {
    for (const DType to : kKernelTypes) {
      for (const std::int64_t count : {1, 7, 33, 2049}) {
        const RandomRows source({from}, 1, count, 1);
        const Guarded guarded(source.bytes);
        std::vector<std::byte> result(count * element_bytes(to) + 1, std::byte{0x5A});
        cast(guarded.data, from, result.data(), to, count, 1);
        ASSERT_EQ(result.back(), std::byte{0x5A});
        for (std::int64_t i = 0; i < count; ++i) {
          const double half_step = std::ldexp(std::abs(source.values[i]), -mantissa_bits(to) - 1);
          ASSERT_NEAR(value_at(result.data(), to, i), source.values[i], std::max(half_step, value_of_code(1, to) / 2));
        }
      }
    }
  }
}

TEST_P(Kernels, ClampOnlyFiniteValuesThatOverflow) {
  const std::vector<float> inputs{448, 1000, -70000, std::nanf(""), std::numeric_limits<float>::infinity()};
  std::vector<std::byte> narrow(2 * inputs.size());
  EXPECT_EQ(cast(inputs.data(), DType::kF32, narrow.data(), DType::kF16, inputs.size(), 1, Overflow::kClamp), 1);
  const std::vector<double> expected{448, 1000, -65504, std::nan(""), std::numeric_limits<double>::infinity()};
  for (std::size_t i = 0; i < inputs.size(); ++i)
    EXPECT_TRUE(same(value_at(narrow.data(), DType::kF16, i), expected[i]));
  const NonFinite found = count_non_finite(narrow.data(), DType::kF16, inputs.size(), 1);
  EXPECT_EQ(found.nans, 1);
  EXPECT_EQ(found.infinities, 1);
}

TEST_P(Kernels, ScalesKeepLargeAndSmallRows) {
  const std::vector<float> values{448, 465, 1000, 70000, 1e-9F, -3e-9F, 2e-9F, 0, 0, 0, 0, 0};
  const StorageFormat format{DType::kF8E4M3, true};
  std::vector<std::byte> stored(3 * stored_row_bytes(format, 4));
  EXPECT_EQ(convert_rows(stored_rows(values.data(), {}, 3, 4), stored.data(), format, 1), 0);
  std::vector<float> back(values.size());
  convert_rows(stored_rows(stored.data(), format, 3, 4), back.data(), {}, 1);
  for (std::size_t i = 0; i < values.size(); ++i) EXPECT_NEAR(back[i], values[i], std::abs(values[i]) / 16);
}

std::vector<float> product(const std::vector<float>& x, const StoredMatrix& weight, Orientation orientation,
                           int threads) {
  const std::int64_t inputs = orientation == Orientation::kOutIn ? weight.columns : weight.rows;
  const std::int64_t outputs = weight.rows + weight.columns - inputs;
  const auto rows = static_cast<std::int64_t>(x.size()) / inputs;
  std::vector<float> y(rows * outputs, 1);
  multiply_add({x.data(), rows, inputs, inputs}, weight, orientation, {y.data(), rows, outputs, outputs}, threads);
  return y;
}

TEST_P(Kernels, MultiplyAtOddSizes) {
  std::vector<Shape> sizes{{1, 1, 1}, {1, 13, 67}, {2, 5, 31}, {3, 70, 33}, {4, 9, 130}, {5, 25, 1100}, {19, 131, 65}};
  for (std::int64_t rows = 1; exhaustive() && rows <= 70; ++rows)
    sizes.push_back({rows, 300 - 3 * rows, 29 + 7 * rows});
  for (const StorageFormat format : all_formats()) {
    for (const Shape& size : sizes) {
      const RandomRows stored(format, size[1], size[2], 2);
      const Guarded guarded(stored.bytes);
      const StoredMatrix weight = stored_rows(guarded.data, format, size[1], size[2]);
      for (const Orientation orientation : {Orientation::kOutIn, Orientation::kInOut}) {
        const bool out_in = orientation == Orientation::kOutIn;
        const std::int64_t inputs = size[out_in ? 2 : 1];
        const std::vector<float> x = random_floats(size[0] * inputs, 3);
        std::vector<double> expected = reference_product(x, stored.values, inputs, size[out_in ? 1 : 2],
                                                         out_in ? Shape{1, size[2]} : Shape{size[2], 1});
        for (double& value : expected) value += 1;
        const std::vector<float> y = product(x, weight, orientation, 1);
        ASSERT_LT(largest_difference(y, expected), 1e-4) << dtype_name(format.dtype) << format_shape(size) << out_in;
        ASSERT_EQ(product(x, weight, orientation, 3), y);
      }
    }
  }
}

// Repeats a few random rows, since making them all would take seconds.
RandomRows repeating_rows(StorageFormat format, std::int64_t rows, std::int64_t columns) {
  const std::int64_t period = std::min<std::int64_t>(rows, 13);
  const RandomRows few(format, period, columns, 2);
  RandomRows all = few;
  for (std::int64_t row = period; row < rows; row += period) {
    all.append(few.bytes.data(), few.bytes.size());
    all.values.insert(all.values.end(), few.values.begin(), few.values.end());
  }
  all.bytes.resize(rows * stored_row_bytes(format, columns));
  return all;
}

TEST_P(Kernels, ARelayGivesTheBitsOfOneThread) {
  // One block, several with a short last one, rows without a whole tile, and rows that exceed a block.
  for (const Shape& size : {Shape{5, 200}, Shape{900, 397}, Shape{10'000, 7}, Shape{2, 33'000}}) {
    for (const DType dtype : kKernelTypes) {
      const RandomRows stored = repeating_rows({dtype}, size[0], size[1]);
      const Guarded guarded(stored.bytes);
      const StoredMatrix weight = stored_rows(guarded.data, {dtype}, size[0], size[1]);
      const std::vector<float> x = random_floats(size[0], 3);
      const auto in_relay = [&](int threads) {
        std::vector<float> y(size[1], 1);
        multiply_in_relay({x.data(), 1, size[0], size[0]}, weight, {y.data(), 1, size[1], size[1]}, threads);
        return y;
      };
      std::vector<double> expected = reference_product(x, stored.values, size[0], size[1], {size[1], 1});
      for (double& value : expected) value += 1;
      const std::vector<float> y = in_relay(2);
      ASSERT_LT(largest_difference(y, expected), 1e-3) << dtype_name(dtype) << format_shape(size);
      ASSERT_EQ(y, product(x, weight, Orientation::kInOut, 1));
      ASSERT_EQ(y, in_relay(4));
      // Here the threads' parts run one after another, as they do in a forked child.
      run_while_others_sleep(2, [&] { ASSERT_EQ(y, in_relay(3)); });
    }
  }
}

TEST_P(Kernels, ALargeWeightWithShortRowsGivesTheSameBitsOnAnyThreads) {
  for (const StorageFormat format : all_formats()) {
    const RandomRows stored = repeating_rows(format, 600, 1100);
    const StoredMatrix whole = stored_rows(stored.bytes.data(), format, 600, 1100);
    const std::vector<float> x = random_floats(600, 3);
    for (const StoredMatrix& weight : {whole, block_of(whole, 0, 600, 100, 900)}) {
      const std::vector<float> y = product(x, weight, Orientation::kInOut, 1);
      for (const int threads : {2, 3, 5}) ASSERT_EQ(product(x, weight, Orientation::kInOut, threads), y);
    }
    // The store passes a weight in parts. Here the first is large and the second is not.
    const EncodedRows rows = encoded_rows(stored.bytes.data(), format, 600, 1100);
    const std::vector<EncodedRows> parts{rows.with_rows(0, 550), rows.with_rows(550, 50)};
    std::vector<float> y(1100, 1);
    multiply_add({x.data(), 1, 600, 600}, parts, Orientation::kInOut, {y.data(), 1, 1100, 1100}, 2);
    ASSERT_EQ(y, product(x, whole, Orientation::kInOut, 1));
  }
}

TEST_P(Kernels, MultiplyByEveryFp8Code) {
  constexpr std::int64_t kWidth = 70;
  for (const DType dtype : {DType::kF8E4M3, DType::kF8E5M2}) {
    std::vector<std::byte> rows(256 * kWidth);
    for (int code = 0; code < 256; ++code) rows[code * kWidth + code % kWidth] = static_cast<std::byte>(code);
    for (const std::int64_t x_rows : {1, 9}) {
      const std::vector<float> ones(x_rows * kWidth, 1);
      const auto out_in = product(ones, stored_rows(rows.data(), {dtype}, 256, kWidth), Orientation::kOutIn, 1);
      const std::vector<std::byte> codes = every_code(dtype);
      const auto in_out =
          product(std::vector<float>(x_rows, 1), stored_rows(codes.data(), {dtype}, 1, 256), Orientation::kInOut, 1);
      for (std::size_t i = 0; i < out_in.size(); ++i) {
        const auto expected = static_cast<float>(1 + value_of_code(i % 256, dtype));
        ASSERT_TRUE(same(out_in[i], expected) && same(in_out[i], expected)) << dtype_name(dtype) << " code " << i % 256;
      }
    }
  }
}

TEST_P(Kernels, GatherRows) {
  for (const StorageFormat format : all_formats()) {
    const RandomRows stored(format, 9, 37, 4);
    const StoredMatrix table = stored_rows(stored.bytes.data(), format, 9, 37);
    const std::vector<std::int64_t> indices{8, 0, 8, 3};
    std::vector<float> rows(4 * 37);
    gather_rows(table, indices, rows.data(), DType::kF32, 2);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      ASSERT_FLOAT_EQ(rows[i], static_cast<float>(stored.values[indices[i / 37] * 37 + i % 37]));
    }
    for (const std::int64_t wrong : {-1, 9}) {
      EXPECT_TRUE(
          throws<RangeError>([&] { gather_rows(table, {&wrong, 1}, rows.data(), DType::kF32, 1); }, {"9 rows"}));
    }
  }
}

}  // namespace
}  // namespace headrace::testing

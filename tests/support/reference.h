// Floating-point formats worked out from their definitions, with none of the kernels' code.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <random>
#include <vector>

#include "headrace/kernels.h"

namespace headrace::testing {

inline constexpr DType kKernelTypes[] = {DType::kF32, DType::kBF16, DType::kF16, DType::kF8E4M3, DType::kF8E5M2};

inline bool exhaustive() { return std::getenv("HEADRACE_EXHAUSTIVE") != nullptr; }

inline int mantissa_bits(DType dtype) {
  return dtype == DType::kF32      ? 23
         : dtype == DType::kBF16   ? 7
         : dtype == DType::kF16    ? 10
         : dtype == DType::kF8E4M3 ? 3
                                   : 2;
}

inline double value_of_code(std::uint32_t code, DType dtype) {
  const int width = element_bits(dtype);
  const int mantissa_width = mantissa_bits(dtype);
  const int top_exponent = (1 << (width - 1 - mantissa_width)) - 1;
  const std::uint32_t mantissa = code & ((1U << mantissa_width) - 1);
  const auto exponent = static_cast<int>(code >> mantissa_width) & top_exponent;
  const double sign = (code >> (width - 1)) != 0 ? -1 : 1;
  // e4m3 has no infinities, and spends only its last code on NaN.
  if (exponent == top_exponent && (dtype != DType::kF8E4M3 || mantissa == 7)) {
    return mantissa == 0 ? sign * std::numeric_limits<double>::infinity() : std::nan("");
  }
  const double fraction = std::ldexp(mantissa, -mantissa_width) + (exponent == 0 ? 0 : 1);
  return sign * std::ldexp(fraction, std::max(exponent, 1) - top_exponent / 2);
}

inline double value_at(const void* data, DType dtype, std::int64_t index) {
  std::uint32_t code = 0;
  std::memcpy(&code, static_cast<const std::byte*>(data) + index * element_bytes(dtype), element_bytes(dtype));
  return value_of_code(code, dtype);
}

// Random stored rows with magnitudes below 2, and the values that they stand for.
struct RandomRows {
  RandomRows(StorageFormat format, std::int64_t rows, std::int64_t columns, std::uint32_t seed) {
    std::mt19937 random(seed);
    const int width = element_bytes(format.dtype);
    for (std::int64_t row = 0; row < rows; ++row) {
      const float scale = format.scaled ? 0.25F + static_cast<float>(random() % 64) / 32 : 1;
      for (std::int64_t column = 0; column < columns; ++column) {
        const int bits = 8 * width;
        // The exponent's top bit is off. In the wide-ranged types its next four are on, to keep clear of subnormals.
        std::uint32_t code = (random() >> (32 - bits)) & ~(1U << (bits - 2));
        if (format.dtype == DType::kF32 || format.dtype == DType::kBF16) code |= 0xFU << (bits - 6);
        append(&code, width);
        values.push_back(value_of_code(code, format.dtype) * scale);
      }
      if (format.scaled) append(&scale, sizeof scale);
    }
  }

  void append(const void* data, std::size_t count) {
    bytes.insert(bytes.end(), static_cast<const std::byte*>(data), static_cast<const std::byte*>(data) + count);
  }

  std::vector<std::byte> bytes;
  std::vector<double> values;
};

inline std::vector<float> random_floats(std::size_t count, std::uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random() % 2001) / 1000 - 1;
  return values;
}

// x @ weight, where the weight's value at (input, output) is weight[offset + input * strides[0] + output * strides[1]].
inline std::vector<double> reference_product(const std::vector<float>& x, const std::vector<double>& weight,
                                             std::int64_t inputs, std::int64_t outputs, const Shape& strides,
                                             std::int64_t offset = 0) {
  const auto rows = static_cast<std::int64_t>(x.size()) / inputs;
  std::vector<double> y(rows * outputs);
  const double* const origin = weight.data() + offset;
  const std::int64_t input_stride = strides[0];
  const std::int64_t output_stride = strides[1];
  for (std::int64_t at = 0; at < rows * outputs; ++at) {
    const float* const row = x.data() + at / outputs * inputs;
    const double* const column = origin + at % outputs * output_stride;
    double sum = 0;
    for (std::int64_t input = 0; input < inputs; ++input) sum += row[input] * column[input * input_stride];
    y[at] = sum;
  }
  return y;
}

// NaN if any value is.
inline double largest_difference(const std::vector<float>& actual, const std::vector<double>& expected) {
  double largest = actual.size() == expected.size() ? 0 : std::nan("");
  for (std::size_t i = 0; i < actual.size() && !std::isnan(largest); ++i) {
    const double difference = std::abs(actual[i] - expected[i]);
    if (!(difference <= largest)) largest = difference;
  }
  return largest;
}

}  // namespace headrace::testing

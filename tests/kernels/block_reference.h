// GGUF's blocks worked out a value at a time from their definitions, with none of the kernels' code.
#pragma once

#include <algorithm>

#include "headrace/internal/codec.h"
#include "headrace/internal/formats.h"
#include "support/reference.h"

namespace headrace::testing {

inline float value_in_block(BlockType type, const std::uint8_t* block, int i) {
  using enum BlockType;
  static constexpr float kNonLinear[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  static constexpr double kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const auto half = [&](int at) { return static_cast<float>(value_at(block + at, DType::kF16, 0)); };
  const auto bits = [&](int at, int first, int count) { return (block[at] >> first) & ((1 << count) - 1); };
  const auto nibble = [&](int at) { return bits(at + i % 16, 4 * (i / 16 % 2), 4); };
  const auto five = [&](int at) { return nibble(at + 4) + 16 * bits(at + i / 8, i % 8, 1); };
  const auto one = [&](int at) { return bits(at + i % 32, i / 32, 1); };
  const auto two = [&](int at) { return bits(at + 32 * (i / 128) + i % 32, 2 * (i / 32 % 4), 2); };
  const auto four = [&](int at) { return bits(at + 32 * (i / 64) + i % 32, 4 * (i / 32 % 2), 4); };
  const int run = i / 16;
  const int group = i / 32;
  switch (type) {
    case kQ40:
      return half(0) * (nibble(2) - 8);
    case kQ41:
      return half(0) * nibble(4) + half(2);
    case kQ50:
      return half(0) * (five(2) - 16);
    case kQ51:
      return half(0) * five(4) + half(2);
    case kQ80:
      return half(0) * static_cast<std::int8_t>(block[2 + i]);
    case kIq4Nl:
      return half(0) * kNonLinear[nibble(2)];
    case kMxfp4:
      return static_cast<float>(std::ldexp(kE2M1[nibble(1)], block[0] - 127));
    case kQ2K:
      return half(80) * bits(run, 0, 4) * two(16) - half(82) * bits(run, 4, 4);
    case kQ3K:
      return half(108) * (bits(96 + run % 8, 4 * (run / 8), 4) + 16 * bits(104 + run % 4, 2 * (run / 4), 2) - 32) *
             (two(32) + 4 * one(0) - 4);
    case kQ4K:
    case kQ5K: {
      const int scale = group < 4 ? bits(4 + group, 0, 6) : bits(8 + group, 0, 4) + 16 * bits(group, 6, 2);
      const int least = group < 4 ? bits(8 + group, 0, 6) : bits(8 + group, 4, 4) + 16 * bits(4 + group, 6, 2);
      return half(0) * scale * (type == kQ4K ? four(16) : four(48) + 16 * one(16)) - half(2) * least;
    }
    case kQ6K:
      return half(208) * static_cast<std::int8_t>(block[192 + run]) *
             (bits(64 * (i / 128) + i % 64, 4 * (i / 64 % 2), 4) + 16 * two(128) - 32);
    case kIq4Xs:
      return half(0) * (bits(4 + group / 2, 4 * (group % 2), 4) + 16 * bits(2 + group / 4, 2 * (group % 4), 2) - 32) *
             kNonLinear[nibble(8 + 16 * group)];
  }
  return std::nanf("");
}

// Where a type's float16 scales are.
inline std::vector<int> scale_offsets(BlockType type) {
  using enum BlockType;
  if (type == kMxfp4) return {};
  if (type == kQ2K) return {80, 82};
  if (type == kQ3K) return {108};
  if (type == kQ6K) return {208};
  return type == kQ41 || type == kQ51 || type == kQ4K || type == kQ5K ? std::vector{0, 2} : std::vector{0};
}

// Rows of random blocks, and the values that they stand for. Scales are small, of either sign, and some are subnormal.
struct RandomBlocks {
  RandomBlocks(const BlockLayout& type, std::int64_t row_count, std::int64_t column_count, std::uint32_t seed = 1)
      : layout(type), rows(row_count), columns(column_count), bytes(rows * columns / layout.values * layout.bytes) {
    std::mt19937 random(seed);
    for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
    const std::vector<int> scales = scale_offsets(layout.type);
    for (std::size_t at = 0; at < bytes.size(); at += layout.bytes) {
      for (const int offset : scales) bytes[at + offset + 1] &= std::byte{0x8F};
      if (scales.empty()) bytes[at] = static_cast<std::byte>(116 + random() % 4);
    }
    find_values();
  }

  void find_values() {
    values.clear();
    const auto* const first = reinterpret_cast<const std::uint8_t*>(bytes.data());
    for (std::size_t at = 0; at < bytes.size(); at += layout.bytes) {
      for (int i = 0; i < layout.values; ++i) values.push_back(value_in_block(layout.type, first + at, i));
    }
  }

  StorageFormat format() const { return block_format(layout.type); }
  EncodedRows at(const void* data) const { return encoded_rows(data, format(), rows, columns); }

  BlockLayout layout;
  std::int64_t rows;
  std::int64_t columns;
  std::vector<std::byte> bytes;
  std::vector<double> values;
};

// What activations become in an integer product: each 32 are whole multiples of a 127th of their largest.
inline std::vector<float> rounded_to_8_bits(std::vector<float> x) {
  for (std::size_t first = 0; first < x.size(); first += 32) {
    const std::span<float> group(&x[first], 32);
    float largest = 0;
    for (const float value : group) largest = std::max(largest, std::abs(value));
    if (largest == 0) continue;
    for (float& value : group) value = std::nearbyint(value * (127 / largest)) * (largest / 127);
  }
  return x;
}

// The largest difference, as a share of the largest expected magnitude.
inline double relative_difference(const std::vector<float>& actual, const std::vector<double>& expected) {
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  return largest_difference(actual, expected) / largest;
}

}  // namespace headrace::testing

// Turning runs of codes, scales and zeros into floats, for the formats that keep them in separate planes.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "headrace/internal/grouped_formats.h"

namespace headrace {

using FloatTable = std::array<float, 16>;
inline constexpr FloatTable kE2M1Values{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
inline constexpr FloatTable kNormalFloat4Values{-1.0F,
                                                -0.6961928009986877F,
                                                -0.5250730514526367F,
                                                -0.39491748809814453F,
                                                -0.28444138169288635F,
                                                -0.18477343022823334F,
                                                -0.09105003625154495F,
                                                0.0F,
                                                0.07958029955625534F,
                                                0.16093020141124725F,
                                                0.24611230194568634F,
                                                0.33791524171829224F,
                                                0.44070982933044434F,
                                                0.5626170039176941F,
                                                0.7229568362236023F,
                                                1.0F};
inline constexpr FloatTable kFloat4Values{0, 0.0625F / 12,  8.0F / 12,  1,  4.0F / 12,  0.5,  2.0F / 12,  0.25,
                                          0, -0.0625F / 12, -8.0F / 12, -1, -4.0F / 12, -0.5, -2.0F / 12, -0.25};

// 2^(byte - bias), for a bias of 127 or 128.
constexpr std::array<float, 256> powers_of_two(std::uint32_t bias) {
  std::array<float, 256> powers{};
  for (std::uint32_t byte = 0; byte < powers.size(); ++byte) {
    const bool is_subnormal = byte + 127 <= bias;
    powers[byte] = std::bit_cast<float>(is_subnormal ? 1U << (byte + 149 - bias) : (byte + 127 - bias) << 23);
  }
  return powers;
}

inline constexpr std::array<float, 256> kE8M0Values = [] {
  std::array<float, 256> values = powers_of_two(127);
  values.back() = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

// The two values of each byte.
using PairTable = std::array<std::array<float, 2>, 256>;

template <typename Value>
constexpr PairTable pairs_of(const std::array<Value, 16>& values, bool high_first) {
  PairTable pairs{};
  for (std::size_t byte = 0; byte < pairs.size(); ++byte) {
    pairs[byte][high_first ? 1 : 0] = values[byte % 16];
    pairs[byte][high_first ? 0 : 1] = values[byte / 16];
  }
  return pairs;
}

// For the floats of 4 bits.
const PairTable& pairs_of(Codes codes);

template <typename Value>
Value value_at(const std::byte* values, std::int64_t index = 0) {
  Value value;
  std::memcpy(&value, values + index * sizeof value, sizeof value);
  return value;
}

// Writes what the codes [first, first + count) of a row stand for. `first` is at the start of a byte. Packed codes
// stand for themselves.
void widen_codes(Codes codes, int bits, const std::byte* row, std::int64_t first, std::int64_t count, float* values);

// The same for the low or the high half of each byte.
void widen_e2m1_halves(const std::byte* bytes, bool is_high, std::int64_t count, float* values);

// The same for whole words of AWQ's codes or zeros.
void widen_awq_codes(const std::byte* row, std::int64_t first, std::int64_t count, float* values);

void widen_scales(DType dtype, const std::byte* row, std::int64_t first, std::int64_t count, float* values);

// What must be added to a word of zeros of 2, 4 or 8 bits. GPTQ's writer subtracts one from all the zeros of a word at
// once, so a zero of 0 borrows from its neighbour, and only the same addition undoes that.
constexpr std::uint32_t missing_from_zeros(const TransposedLayout& layout) {
  return layout.packing == Packing::kGptq ? 0xFFFFFFFFU / ((1U << layout.bits) - 1) : 0;
}

}  // namespace headrace

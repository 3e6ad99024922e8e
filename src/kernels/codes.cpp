#include "kernels/codes.h"

#include "kernels/simd.h"

namespace headrace {
namespace {

constexpr PairTable kIntegerPairs = pairs_of(FloatTable{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, false);
constexpr PairTable kE2M1Pairs = pairs_of(kE2M1Values, false);
constexpr PairTable kNormalFloat4Pairs = pairs_of(kNormalFloat4Values, true);
constexpr PairTable kFloat4Pairs = pairs_of(kFloat4Values, true);

void widen_pairs(const PairTable& pairs, const std::byte* bytes, std::int64_t count, float* values) {
#pragma GCC unroll 8
  for (std::int64_t at = 0; at < count / 2; ++at) {
    std::memcpy(values + 2 * at, pairs[value_at<std::uint8_t>(bytes, at)].data(), sizeof pairs[0]);
  }
  if (count % 2 != 0) values[count - 1] = pairs[value_at<std::uint8_t>(bytes, count / 2)][0];
}

template <typename Integer>
void widen_integers(const std::byte* __restrict bytes, std::int64_t count, float* __restrict values) {
  for (std::int64_t at = 0; at < count; ++at) values[at] = value_at<Integer>(bytes, at);
}

void widen_bit_stream(int bits, const std::byte* bytes, std::int64_t count, float* values) {
  std::uint32_t waiting = 0;
  int waiting_bits = 0;
  for (std::int64_t at = 0; at < count; ++at, waiting >>= bits, waiting_bits -= bits) {
    if (waiting_bits < bits) {
      waiting |= std::to_integer<std::uint32_t>(*bytes++) << waiting_bits;
      waiting_bits += 8;
    }
    values[at] = static_cast<float>(waiting & ((1U << bits) - 1));
  }
}

}  // namespace

const PairTable& pairs_of(Codes codes) {
  if (codes == Codes::kNormalFloat4) return kNormalFloat4Pairs;
  return codes == Codes::kFloat4 ? kFloat4Pairs : kE2M1Pairs;
}

void widen_codes(Codes codes, int bits, const std::byte* row, std::int64_t first, std::int64_t count, float* values) {
  const std::byte* const bytes = row + first * bits / 8;
  switch (codes) {
    case Codes::kFloat8E4M3:
      return simd::widen(bytes, DType::kF8E4M3, 1, values, count);
    case Codes::kFloat8E5M2:
      return simd::widen(bytes, DType::kF8E5M2, 1, values, count);
    case Codes::kInt8:
      return widen_integers<std::int8_t>(bytes, count, values);
    case Codes::kE2M1:
    case Codes::kE2M1Down:
    case Codes::kNormalFloat4:
    case Codes::kFloat4:
      return widen_pairs(pairs_of(codes), bytes, count, values);
    case Codes::kPacked:
      if (bits == 4) return widen_pairs(kIntegerPairs, bytes, count, values);
      return bits == 8 ? widen_integers<std::uint8_t>(bytes, count, values)
                       : widen_bit_stream(bits, bytes, count, values);
  }
}

void widen_e2m1_halves(const std::byte* bytes, bool is_high, std::int64_t count, float* values) {
  for (std::int64_t at = 0; at < count; ++at) values[at] = kE2M1Pairs[value_at<std::uint8_t>(bytes, at)][is_high];
}

void widen_awq_codes(const std::byte* row, std::int64_t first, std::int64_t count, float* values) {
  for (std::int64_t at = 0; at < count; at += 8) {
    // The low half has the even columns, and the high half the odd ones.
    const auto word = value_at<std::uint32_t>(row, (first + at) / 8);
    const std::uint32_t firsts = (word & 0x0F0F) | (word >> 12 & 0xF0F0);
    const std::uint32_t seconds = (word >> 4 & 0x0F0F) | (word >> 16 & 0xF0F0);
    float* pair = values + at;
    for (const std::uint32_t byte : {firsts & 0xFF, seconds & 0xFF, firsts >> 8, seconds >> 8}) {
      std::memcpy(pair, kIntegerPairs[byte].data(), sizeof kIntegerPairs[0]);
      pair += 2;
    }
  }
}

void widen_scales(DType dtype, const std::byte* row, std::int64_t first, std::int64_t count, float* values) {
  if (dtype != DType::kF8E8M0) return simd::widen(row + first * element_bytes(dtype), dtype, 1, values, count);
  for (std::int64_t at = 0; at < count; ++at) values[at] = kE8M0Values[value_at<std::uint8_t>(row, first + at)];
}

}  // namespace headrace

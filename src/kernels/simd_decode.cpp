// The exact values of GGUF's blocks.
//
// A scale times a code has at most 24 significant bits in every type, so it makes no difference whether the compiler
// fuses that product with the addition of an offset.
#include <bit>

#include "kernels/block_tables.h"
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_decode.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

using Byte = std::uint8_t;

// Every type stores its codes in runs of 16 values that have one scale. A run is one vector, where there are vectors.
constexpr int kRun = 16;
#if HWY_TARGET == HWY_SCALAR
using Run = std::array<Byte, kRun>;

Run bits(const Byte* source, int first, int count) {
  Run run;
  for (int i = 0; i < kRun; ++i) run[i] = (source[i] >> first) & ((1 << count) - 1);
  return run;
}

Run joined(Run low, const Run& high, int low_bits) {
  for (int i = 0; i < kRun; ++i) low[i] |= high[i] << low_bits;
  return low;
}

Run spread_bits(const Byte* source) {
  Run run;
  for (int i = 0; i < kRun; ++i) run[i] = (source[i / 8] >> i % 8) & 1;
  return run;
}

Run looked_up(const CodeTable& table, Run run) {
  for (Byte& code : run) code = table[code];
  return run;
}

void store_run(const Run& run, int zero, std::int8_t* codes) {
  for (int i = 0; i < kRun; ++i) codes[i] = static_cast<std::int8_t>(run[i] - zero);
}
#else
constexpr hn::Full128<Byte> kRuns;
constexpr hn::Full128<std::uint16_t> kRunPairs;
using Run = hn::Vec<decltype(kRuns)>;

// Of each of 16 bytes, `count` bits from bit `first` on.
HWY_INLINE Run bits(const Byte* source, int first, int count) {
  const auto shifted = hn::ShiftRightSame(hn::BitCast(kRunPairs, hn::LoadU(kRuns, source)), first);
  return hn::And(hn::BitCast(kRuns, shifted), hn::Set(kRuns, (1 << count) - 1));
}

HWY_INLINE Run joined(Run low, Run high, int low_bits) {
  return hn::Or(low, hn::BitCast(kRuns, hn::ShiftLeftSame(hn::BitCast(kRunPairs, high), low_bits)));
}

// The 16 bits of two bytes.
HWY_INLINE Run spread_bits(const Byte* source) {
  const Byte pair[8] = {source[0], source[1]};
  return hn::IfThenElseZero(hn::LoadMaskBits(kRuns, pair), hn::Set(kRuns, 1));
}

HWY_INLINE Run looked_up(const CodeTable& table, Run run) {
  return hn::TableLookupBytes(hn::LoadU(kRuns, reinterpret_cast<const Byte*>(table.data())), run);
}

HWY_INLINE void store_run(Run run, int zero, std::int8_t* codes) {
  hn::StoreU(hn::Sub(run, hn::Set(kRuns, zero)), kRuns, reinterpret_cast<Byte*>(codes));
}
#endif

HWY_INLINE float half_at(const Byte* source) {
  const std::uint32_t code = source[0] | source[1] << 8;
#if HEADRACE_NATIVE_FLOAT16
  const hn::CappedTag<float, 1> one;
  const hn::Rebind<std::uint16_t, decltype(one)> shorts;
  const hn::Rebind<hwy::float16_t, decltype(one)> halves;
  return hn::GetLane(hn::PromoteTo(one, hn::BitCast(halves, hn::Set(shorts, code))));
#else
  const std::uint32_t magnitude = code & 0x7FFF;
  const std::uint32_t rebias = magnitude < 0x7C00 ? Float16::kRebias : 2 * Float16::kRebias;
  const float value = magnitude < 0x400 ? magnitude * 0x1p-24F : std::bit_cast<float>((magnitude << 13) + rebias);
  return code == magnitude ? value : -value;
#endif
}

// Writes scale * (code - zero) + offset. Adding -0 changes nothing, whereas adding 0 would change a -0.
HWY_INLINE void write_run(float* values, Run run, int zero, float scale, float offset = -0.0F) {
  std::int8_t codes[kRun];
  store_run(run, zero, codes);
  for (int at = 0; at < kRun; at += kLanes) {
    const Ints wide = hn::PromoteTo(kInts, hn::LoadU(hn::Rebind<std::int8_t, FloatTag>(), codes + at));
    const Floats scaled = hn::MulAdd(hn::ConvertTo(kFloats, wide), hn::Set(kFloats, scale), hn::Set(kFloats, offset));
    hn::StoreU(scaled, kFloats, values + at);
  }
}

// Writes run number `run` of a block of 32 values.
template <BlockType kType>
HWY_INLINE void decode_small(const Byte* block, int run, float* values) {
  using enum BlockType;
  const auto nibbles = [&](int at) { return bits(block + at, 4 * run, 4); };
  const auto five_bits = [&](int at) { return joined(nibbles(at + 4), spread_bits(block + at + 2 * run), 4); };
  if constexpr (kType == kQ40) write_run(values, nibbles(2), 8, half_at(block));
  if constexpr (kType == kQ41) write_run(values, nibbles(4), 0, half_at(block), half_at(block + 2));
  if constexpr (kType == kQ50) write_run(values, five_bits(2), 16, half_at(block));
  if constexpr (kType == kQ51) write_run(values, five_bits(4), 0, half_at(block), half_at(block + 2));
  if constexpr (kType == kQ80) write_run(values, bits(block + 2 + kRun * run, 0, 8), 0, half_at(block));
  if constexpr (kType == kIq4Nl) write_run(values, looked_up(kNonLinearValues, nibbles(2)), 0, half_at(block));
  if constexpr (kType == kMxfp4) {
    const std::uint32_t exponent = block[0];  // The scale is 2^(exponent - 128), which is subnormal for 0 and 1.
    const auto scale = std::bit_cast<float>(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23);
    write_run(values, looked_up(kDoubledE2M1Values, nibbles(1)), 0, scale);
  }
}

// The same for a block of 256.
template <BlockType kType>
HWY_INLINE void decode_large(const Byte* __restrict block, int run, float* __restrict values) {
  using enum BlockType;
  const int group = run / 2;
  const int half = kRun * (run % 2);
  const auto one_bit = [&](int at) { return bits(block + at + half, group, 1); };
  const auto two_bits = [&](int at) { return bits(block + at + 32 * (group / 4) + half, 2 * (group % 4), 2); };
  const auto four_bits = [&](int at) { return bits(block + at + 32 * (group / 2) + half, 4 * (group % 2), 4); };
  if constexpr (kType == kQ2K) {
    write_run(values, two_bits(16), 0, half_at(block + 80) * (block[run] & 15),
              -(half_at(block + 82) * (block[run] >> 4)));
  } else if constexpr (kType == kQ3K) {
    const int low = (block[96 + run % 8] >> 4 * (run / 8)) & 15;
    const int high = (block[104 + run % 4] >> 2 * (run / 4)) & 3;
    write_run(values, joined(two_bits(32), one_bit(0), 2), 4, half_at(block + 108) * (low + 16 * high - 32));
  } else if constexpr (kType == kQ4K || kType == kQ5K) {
    const Byte* const packed = block + 4 + group % 4;
    const int scale = group < 4 ? packed[0] & 63 : (packed[8] & 15) + 16 * (packed[0] >> 6);
    const int least = group < 4 ? packed[4] & 63 : (packed[8] >> 4) + 16 * (packed[4] >> 6);
    const Run codes = kType == kQ4K ? four_bits(16) : joined(four_bits(48), one_bit(16), 4);
    write_run(values, codes, 0, half_at(block) * scale, -(half_at(block + 2) * least));
  } else if constexpr (kType == kQ6K) {
    const Run low = bits(block + 64 * (run / 8) + kRun * (run % 4), 4 * (run / 4 % 2), 4);
    const float scale = half_at(block + 208) * static_cast<std::int8_t>(block[192 + run]);
    write_run(values, joined(low, two_bits(128), 4), 32, scale);
  } else {
    const int low = (block[4 + group / 2] >> 4 * (group % 2)) & 15;
    const int high = (block[2 + group / 4] >> 2 * (group % 4)) & 3;
    const Run codes = looked_up(kNonLinearValues, bits(block + 8 + kRun * group, 4 * (run % 2), 4));
    write_run(values, codes, 0, half_at(block) * (low + 16 * high - 32));
  }
}

template <BlockType kType>
void decode_all(const Byte* __restrict block, std::int64_t count, float* __restrict values) {
  constexpr BlockLayout kLayout = layout_of(kType);
  for (; count > 0; --count, block += kLayout.bytes, values += kLayout.values) {
    HEADRACE_UNROLLED
    for (int run = 0; run < kLayout.values / kRun; ++run) {
      if constexpr (kLayout.values == 32) {
        decode_small<kType>(block, run, values + kRun * run);
      } else {
        decode_large<kType>(block, run, values + kRun * run);
      }
    }
  }
}

}  // namespace

void decode_blocks(BlockType type, const std::byte* blocks, std::int64_t count, float* values) {
  with_block_type(type, [&](auto known) { decode_all<known>(reinterpret_cast<const Byte*>(blocks), count, values); });
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(decode_blocks);

void decode_blocks(BlockType type, const std::byte* blocks, std::int64_t count, float* values) {
  HWY_DYNAMIC_DISPATCH(decode_blocks)(type, blocks, count, values);
}

}  // namespace headrace::simd
#endif

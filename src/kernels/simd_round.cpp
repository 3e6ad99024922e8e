// Rounds activations to 8 bits.
#include <array>
#include <bit>
#include <limits>

#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_round.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

constexpr float kLargestCode = 127;
// A group whose values are all smaller becomes zeros, since its scale would be subnormal.
constexpr float kSmallestMagnitude = 0x1p-119F;

HWY_INLINE void round_group(const float* values, RoundedGroup& group) {
  const std::int32_t bits = largest_magnitude_bits(values, kGroupValues);
  const auto largest = std::bit_cast<float>(bits);
  if (HWY_UNLIKELY(bits >= kInfinityBits || largest < kSmallestMagnitude)) {
    group = {.scale = bits >= kInfinityBits ? std::numeric_limits<float>::quiet_NaN() : 0};
    return;
  }
  group.scale = largest / kLargestCode;
  const Floats factor = hn::Set(kFloats, kLargestCode / largest);
  const hn::Rebind<std::int8_t, FloatTag> bytes;
  for (int half = 0; half < 2; ++half) {
    Ints sums = hn::Zero(kInts);
    for (int at = half * kGroupValues / 2; at < (half + 1) * kGroupValues / 2; at += kLanes) {
      const Ints codes = hn::NearestInt(hn::Mul(hn::LoadU(kFloats, values + at), factor));
      hn::StoreU(hn::DemoteTo(bytes, codes), bytes, group.codes + at);
      sums = hn::Add(sums, codes);
    }
    group.half_sums[half] = static_cast<float>(hn::GetLane(hn::SumOfLanes(kInts, sums)));
  }
  group.sum = group.half_sums[0] + group.half_sums[1];
}

HWY_INLINE void put_evens_first(RoundedGroup& group) {
  const auto codes = std::to_array(group.codes);
  HEADRACE_UNROLLED
  for (int at = 0; at < kGroupValues; at += 8) {
    HEADRACE_UNROLLED
    for (int place = 0; place < 8; ++place) group.codes[at + place] = codes[at + place % 4 * 2 + place / 4];
  }
}

}  // namespace

void round_groups(const float* values, std::int64_t count, bool evens_first, RoundedGroup* groups) {
  for (std::int64_t group = 0; group < count; ++group) round_group(values + group * kGroupValues, groups[group]);
  for (std::int64_t group = 0; evens_first && group < count; ++group) put_evens_first(groups[group]);
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(round_groups);

void round_groups(const float* values, std::int64_t count, bool evens_first, RoundedGroup* groups) {
  HWY_DYNAMIC_DISPATCH(round_groups)(values, count, evens_first, groups);
}

}  // namespace headrace::simd
#endif

// Vectorised conversions to and from float32, and scans of float32.
#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_cast.cpp"
#include <hwy/foreach_target.h>

#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

template <typename Format, bool kScaled>
void widen_run(const std::byte* source, float factor, float* destination, std::int64_t count) {
  const std::int64_t whole = count / kPair * kPair;
  widen_padded<Format, kScaled>(source, factor, destination, whole);
  if (whole >= count) return;
  float last[kPair];
  widen_padded<Format, kScaled>(source + whole * Format::kBytes, factor, last, count - whole);
  std::memcpy(static_cast<void*>(destination + whole), last, (count - whole) * sizeof(float));
}

// Returns how many lanes were clamped.
template <typename Format>
HWY_INLINE std::size_t narrow_vector(Floats values, Ints overflow_code, void* destination) {
  const hn::RebindToUnsigned<FloatTag> naturals;
  const Ints bits = hn::BitCast(kInts, values);
  const Ints magnitude = hn::And(bits, hn::Set(kInts, kMagnitudeBits));
  const Ints infinity = hn::Set(kInts, kInfinityBits);
  const Ints largest = hn::Set(kInts, Format::kLargest);

  // Just under half a step, and one more where the result would be odd, rounds ties to even.
  const Ints odd = hn::And(hn::ShiftRight<Format::kDroppedBits>(magnitude), hn::Set(kInts, 1));
  const Ints nudge = hn::Add(odd, hn::Set(kInts, (1 << (Format::kDroppedBits - 1)) - 1 - Format::kRebias));
  Ints code = hn::ShiftRight<Format::kDroppedBits>(hn::Add(hn::Min(magnitude, infinity), nudge));
  if constexpr (!Format::kIsFloat32Prefix) {
    const Ints anchor = hn::Set(kInts, Format::kSubnormalAnchor);
    const Floats rounded = hn::Add(hn::BitCast(kFloats, magnitude), hn::BitCast(kFloats, anchor));
    code = hn::IfThenElse(hn::Lt(magnitude, hn::Set(kInts, Format::kRebias + (1 << 23))),
                          hn::Sub(hn::BitCast(kInts, rounded), anchor), code);
  }

  std::size_t clamped = 0;
  const auto too_large = hn::Gt(code, largest);
  if (HWY_UNLIKELY(!hn::AllFalse(kInts, too_large))) {
    const Ints infinity_code = hn::Set(kInts, Format::kLargest + (Format::kHasInfinity ? 1 : 0));
    Ints instead = hn::IfThenElse(hn::Eq(magnitude, infinity), infinity_code, overflow_code);
    instead = hn::IfThenElse(hn::Gt(magnitude, infinity), hn::Set(kInts, Format::kNan), instead);
    clamped = hn::CountTrue(kInts, hn::And(too_large, hn::Eq(instead, largest)));
    code = hn::IfThenElse(too_large, instead, code);
  }
  const auto sign = hn::ShiftRight<Format::kSignShift>(hn::BitCast(naturals, hn::Xor(bits, magnitude)));
  const hn::Rebind<typename Format::Code, FloatTag> codes;
  hn::StoreU(hn::DemoteTo(codes, hn::Or(code, hn::BitCast(kInts, sign))), codes,
             static_cast<typename Format::Code*>(destination));
  return clamped;
}

template <typename Format>
std::uint64_t narrow_run(const std::byte* source, float scale, std::byte* destination, std::int64_t count,
                         Overflow overflow) {
  const bool to_infinity = Format::kHasInfinity && overflow == Overflow::kAsPyTorch;
  const Ints overflow_code = hn::Set(kInts, Format::kLargest + (to_infinity ? 1 : 0));
  const Floats divisor = hn::Set(kFloats, scale);
  const bool scaled = scale != 1;
  std::uint64_t clamped = 0;
  std::int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    Floats values = load_bytes(kFloats, source + at * sizeof(float));
    if (scaled) values = hn::Div(values, divisor);
    clamped += narrow_vector<Format>(values, overflow_code, destination + at * Format::kBytes);
  }
  if (at >= count) return clamped;
  const PaddedTail tail(source + at * sizeof(float), (count - at) * Float32::kBytes);
  typename Format::Code last[kLanes];
  clamped += narrow_vector<Format>(hn::Div(load_bytes(kFloats, tail.bytes), divisor), overflow_code, last);
  std::memcpy(destination + at * Format::kBytes, last, (count - at) * Format::kBytes);
  return clamped;
}

// The bits of the vector of floats that begins at `at`, without signs. Lanes past `count` are zero.
HWY_INLINE Ints magnitudes_at(const void* source, std::int64_t at, std::int64_t count) {
  const std::byte* first = static_cast<const std::byte*>(source) + at * sizeof(float);
  const Ints bits = HWY_LIKELY(at + kLanes <= count)
                        ? load_bytes(kInts, first)
                        : load_bytes(kInts, PaddedTail(first, (count - at) * Float32::kBytes).bytes);
  return hn::And(bits, hn::Set(kInts, kMagnitudeBits));
}

}  // namespace

void widen(const void* source, DType from, float scale, void* destination, std::int64_t count) {
  with_format(from, [&]<typename Format>(Format) {
    const float factor = scale * Format::kGain;
    const auto run = factor == 1 ? widen_run<Format, false> : widen_run<Format, true>;
    run(static_cast<const std::byte*>(source), factor, static_cast<float*>(destination), count);
  });
}

std::uint64_t narrow(const void* source, float scale, void* destination, DType to, std::int64_t count,
                     Overflow overflow) {
  return with_format(to, [&]<typename Format>(Format) -> std::uint64_t {
    if constexpr (std::is_same_v<Format, Float32>) {
      return 0;
    } else {
      return narrow_run<Format>(static_cast<const std::byte*>(source), scale, static_cast<std::byte*>(destination),
                                count, overflow);
    }
  });
}

float largest_finite_magnitude(const void* source, std::int64_t count) {
  Ints largest = hn::Zero(kInts);
  for (std::int64_t at = 0; at < count; at += kLanes) {
    const Ints magnitude = magnitudes_at(source, at, count);
    largest = hn::Max(largest, hn::IfThenElseZero(hn::Lt(magnitude, hn::Set(kInts, kInfinityBits)), magnitude));
  }
  return std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kInts, largest)));
}

NonFinite count_non_finite(const void* source, std::int64_t count) {
  NonFinite found;
  for (std::int64_t at = 0; at < count; at += kLanes) {
    const Ints magnitude = magnitudes_at(source, at, count);
    found.nans += hn::CountTrue(kInts, hn::Gt(magnitude, hn::Set(kInts, kInfinityBits)));
    found.infinities += hn::CountTrue(kInts, hn::Eq(magnitude, hn::Set(kInts, kInfinityBits)));
  }
  return found;
}

std::int64_t target() { return HWY_TARGET; }

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(widen);
HWY_EXPORT(narrow);
HWY_EXPORT(largest_finite_magnitude);
HWY_EXPORT(count_non_finite);
HWY_EXPORT(target);

void widen(const void* source, DType from, float scale, void* destination, std::int64_t count) {
  HWY_DYNAMIC_DISPATCH(widen)(source, from, scale, destination, count);
}

std::uint64_t narrow(const void* source, float scale, void* destination, DType to, std::int64_t count,
                     Overflow overflow) {
  return HWY_DYNAMIC_DISPATCH(narrow)(source, scale, destination, to, count, overflow);
}

float largest_finite_magnitude(const void* source, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(largest_finite_magnitude)(source, count);
}

NonFinite count_non_finite(const void* source, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(count_non_finite)(source, count);
}

const char* target_name() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(target)()); }

}  // namespace headrace::simd
#endif

// One type for each stored format, saying how its codes become floats. Included once for each SIMD target.
#if defined(HEADRACE_KERNELS_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_FORMATS_INL_H
#undef HEADRACE_KERNELS_FORMATS_INL_H
#else
#define HEADRACE_KERNELS_FORMATS_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "headrace/dtype.h"

// Where Highway emulates this conversion, it is slow, and some releases lose infinities and NaNs.
#undef HEADRACE_NATIVE_FLOAT16
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2 || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)
#define HEADRACE_NATIVE_FLOAT16 1
#else
#define HEADRACE_NATIVE_FLOAT16 0
#endif

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using IntTag = hn::RebindToSigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Ints = hn::Vec<IntTag>;
inline constexpr FloatTag kFloats;
inline constexpr IntTag kInts;
inline constexpr std::int64_t kLanes = hn::MaxLanes(kFloats);
// Formats are widened two vectors at a time, which is one full vector of 16-bit codes.
inline constexpr std::int64_t kPair = 2 * kLanes;
inline constexpr std::int32_t kInfinityBits = 0x7F800000;

// For whole vectors. Compared as integers, infinities are larger than any number, and NaNs larger still.
HWY_INLINE std::int32_t largest_magnitude_bits(const float* values, int count) {
  Ints largest = hn::Zero(kInts);
  for (int at = 0; at < count; at += kLanes) {
    largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(hn::LoadU(kFloats, values + at))));
  }
  return hn::GetLane(hn::MaxOfLanes(kInts, largest));
}
inline constexpr std::int32_t kMagnitudeBits = 0x7FFFFFFF;

template <typename Tag>
HWY_INLINE hn::Vec<Tag> load_bytes(Tag tag, const std::byte* source) {
  return hn::LoadU(tag, reinterpret_cast<const hn::TFromD<Tag>*>(source));
}

// Each format has kBytes, and widen(), which gives kPair values divided by kGain. Products multiply by the gain once,
// with the row's scale.
struct Float32 {
  static constexpr std::int64_t kBytes = 4;
  static constexpr float kGain = 1;

  static HWY_INLINE void widen(const std::byte* source, Floats& first, Floats& second) {
    first = load_bytes(kFloats, source);
    second = load_bytes(kFloats, source + kLanes * kBytes);
  }
};

template <typename CodeType, int kExponentBits, int kMantissaBits, bool kInfinite>
struct SmallFloat {
  using Code = CodeType;
  static constexpr std::int64_t kBytes = sizeof(Code);
  static constexpr bool kHasInfinity = kInfinite;
  static constexpr bool kIsFloat32Prefix = kExponentBits == 8;
  static constexpr int kDroppedBits = 23 - kMantissaBits;
  static constexpr int kSignShift = 31 - kExponentBits - kMantissaBits;
  static constexpr std::int32_t kSign = 1 << (kExponentBits + kMantissaBits);
  static constexpr std::int32_t kSmallestNormal = 1 << kMantissaBits;
  static constexpr std::int32_t kLargest = kInfinite ? kSign - kSmallestNormal - 1 : kSign - 2;
  static constexpr std::int32_t kNan = kBytes == 1 ? kSign - 1 : kSign - kSmallestNormal / 2;
  // What float32's exponent field has more than this format's, for the same value.
  static constexpr std::int32_t kRebias = (128 - (1 << (kExponentBits - 1))) << 23;
  // The float32 whose last place is worth one subnormal step of this format.
  static constexpr std::int32_t kSubnormalAnchor = kRebias + ((kDroppedBits + 1) << 23);
  static constexpr bool kThroughFloat16 = HEADRACE_NATIVE_FLOAT16 && !kIsFloat32Prefix;
  static constexpr float kGain = kThroughFloat16 && kExponentBits == 4 ? 256 : 1;

  static HWY_INLINE void widen(const std::byte* source, Floats& first, Floats& second) {
#if HEADRACE_NATIVE_FLOAT16
    const hn::Rebind<hwy::float16_t, FloatTag> halves;
    const hn::Rebind<std::int16_t, FloatTag> shorts;
    if constexpr (kThroughFloat16 && kBytes == 2) {
      first = hn::PromoteTo(kFloats, hn::BitCast(halves, load_bytes(shorts, source)));
      second = hn::PromoteTo(kFloats, hn::BitCast(halves, load_bytes(shorts, source + kLanes * kBytes)));
      return;
    } else if constexpr (kThroughFloat16) {
      const hn::Repartition<std::int16_t, FloatTag> pair;
      auto bits = hn::PromoteTo(pair, load_bytes(hn::Rebind<std::int8_t, decltype(pair)>(), source));
      bits = hn::ShiftLeft<10 - kMantissaBits>(bits);
      if constexpr (kExponentBits == 4) {
        // The exponent's top bit now repeats the sign, and should be set for NaN alone. Adding one to the code carries
        // into that bit for NaN alone.
        bits = hn::Xor(bits, hn::And(hn::Add(bits, hn::Set(pair, 0x80)), hn::Set(pair, 0x4000)));
      }
      first = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::LowerHalf(shorts, bits)));
      second = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::UpperHalf(shorts, bits)));
      return;
    }
#endif
    first = widen_with_integers(source);
    second = widen_with_integers(source + kLanes * kBytes);
  }

  static HWY_INLINE Floats widen_with_integers(const std::byte* source) {
    return from_codes(hn::PromoteTo(kInts, load_bytes(hn::Rebind<Code, FloatTag>(), source)));
  }

  static HWY_INLINE Floats from_codes(Ints code) {
    if constexpr (kIsFloat32Prefix) {
      return hn::BitCast(kFloats, hn::ShiftLeft<kDroppedBits>(code));
    } else {
      const Ints magnitude = hn::And(code, hn::Set(kInts, kSign - 1));
      const Ints anchor = hn::Set(kInts, kSubnormalAnchor);
      const Floats subnormal = hn::Sub(hn::BitCast(kFloats, hn::Or(anchor, magnitude)), hn::BitCast(kFloats, anchor));
      Ints bits = hn::Add(hn::ShiftLeft<kDroppedBits>(magnitude), hn::Set(kInts, kRebias));
      bits = hn::IfThenElse(hn::Lt(magnitude, hn::Set(kInts, kSmallestNormal)), hn::BitCast(kInts, subnormal), bits);
      const auto non_finite = hn::Gt(magnitude, hn::Set(kInts, kLargest));
      bits = hn::Or(bits, hn::IfThenElseZero(non_finite, hn::Set(kInts, kInfinityBits)));
      return hn::BitCast(kFloats, hn::Or(bits, hn::ShiftLeft<kSignShift>(hn::Xor(code, magnitude))));
    }
  }
};

using BFloat16 = SmallFloat<std::uint16_t, 8, 7, true>;
using Float16 = SmallFloat<std::uint16_t, 5, 10, true>;
using Float8E5M2 = SmallFloat<std::uint8_t, 5, 2, true>;
using Float8E4M3 = SmallFloat<std::uint8_t, 4, 3, false>;

// Calls `visit` with a value of the format's type.
template <typename Visit>
HWY_INLINE auto with_format(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::kBF16:
      return visit(BFloat16());
    case DType::kF16:
      return visit(Float16());
    case DType::kF8E5M2:
      return visit(Float8E5M2());
    case DType::kF8E4M3:
      return visit(Float8E4M3());
    default:
      return visit(Float32());
  }
}

// The last few elements of a run, followed by zeros, so that whole vectors can be read.
struct PaddedTail {
  PaddedTail(const void* source, std::int64_t size) { std::memcpy(bytes, source, static_cast<std::size_t>(size)); }
  alignas(64) std::byte bytes[kPair * sizeof(float)] = {};
};

template <typename Format, bool kScaled>
HWY_INLINE void widen_pair(const std::byte* source, Floats factor, float* destination) {
  Floats first;
  Floats second;
  Format::widen(source, first, second);
  hn::StoreU(kScaled ? hn::Mul(first, factor) : first, kFloats, destination);
  hn::StoreU(kScaled ? hn::Mul(second, factor) : second, kFloats, destination + kLanes);
}

// Writes `count` values, then zeros up to a multiple of kPair. They are divided by the format's gain, and multiplied by
// `factor` if kScaled.
template <typename Format, bool kScaled>
HWY_INLINE void widen_padded(const std::byte* source, float factor, float* destination, std::int64_t count) {
  const Floats factors = hn::Set(kFloats, factor);
  std::int64_t at = 0;
  for (; at + kPair <= count; at += kPair) {
    widen_pair<Format, kScaled>(source + at * Format::kBytes, factors, destination + at);
  }
  if (HWY_LIKELY(at >= count)) return;
  const PaddedTail tail(source + at * Format::kBytes, (count - at) * Format::kBytes);
  widen_pair<Format, kScaled>(tail.bytes, factors, destination + at);
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

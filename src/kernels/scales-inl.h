// Reads a plane of scales or zeros into vectors that have one row of the plane in each lane. Included once for each
// SIMD target that has 128-bit vectors.
#if defined(HEADRACE_KERNELS_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_SCALES_INL_H
#undef HEADRACE_KERNELS_SCALES_INL_H
#else
#define HEADRACE_KERNELS_SCALES_INL_H
#endif

#include "kernels/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {

inline constexpr int kPieceBytes = 16;

// Calls `visit(index, words, bit)` for each of `count` elements of the rows, where it lies from `bit` on in `words`. It
// reads whole pieces, and visits all of the last one.
template <int kBytes, typename Visit>
HWY_INLINE void for_each_element(const std::byte* const* rows, std::int64_t count, const Visit& visit) {
  for (std::int64_t first = 0; first < count; first += kPieceBytes / kBytes) {
    const Words<4> words = TileBlock{rows, first * kBytes}.load(0);
    HEADRACE_UNROLLED
    for (int at = 0; at < kPieceBytes; at += kBytes) visit(first + at / kBytes, words[at / 4], 8 * (at % 4));
  }
}

// Whether all are positive, normal and numbers, as nearly all scales are. It looks at whole pieces.
HWY_INLINE bool are_ordinary_e4m3(const std::byte* const* rows, std::int64_t count) {
  const hn::Full128<std::uint8_t> piece;
  auto others = hn::Zero(piece);
  for (int row = 0; row < kLanes; ++row) {
    for (std::int64_t first = 0; first < count; first += kPieceBytes) {
      const auto bytes = load_bytes(piece, rows[row] + first);
      others = hn::Max(others, hn::Sub(bytes, hn::Set(piece, 8)));
    }
  }
  return hn::AllTrue(piece, hn::Eq(hn::SaturatedSub(others, hn::Set(piece, 126 - 8)), hn::Zero(piece)));
}

// Writes a vector for each of `count` scales of the rows, times `factor`. `out` has room for those of whole pieces.
inline HWY_FLATTEN HWY_NOINLINE void load_scales(DType dtype, const std::byte* const* rows, std::int64_t count,
                                                 float factor, Floats* out) {
  const Floats factors = hn::Set(kFloats, factor);
  const auto put = [&](std::int64_t index, Floats scales) { out[index] = hn::Mul(scales, factors); };
  const auto put_bits = [&](std::int64_t index, Ints bits) { put(index, hn::BitCast(kFloats, bits)); };
  switch (dtype) {
    case DType::kF32:
      return for_each_element<4>(rows, count, [&](std::int64_t index, Ints words, int) { put_bits(index, words); });
    case DType::kBF16:
      return for_each_element<2>(rows, count, [&](std::int64_t index, Ints words, int bit) {
        put_bits(index, hn::ShiftLeft<16>(shifted(words, bit)));
      });
    case DType::kF16:
      return for_each_element<2>(rows, count,
                                 [&](std::int64_t index, Ints words, int bit) { put(index, float16_at(words, bit)); });
    case DType::kF8E4M3:
      if (are_ordinary_e4m3(rows, count)) {
        return for_each_element<1>(rows, count, [&](std::int64_t index, Ints words, int bit) {
          put_bits(index, hn::Add(field(words, bit, 7, 20), hn::Set(kInts, (127 - 7) << 23)));
        });
      }
      return for_each_element<1>(rows, count, [&](std::int64_t index, Ints words, int bit) {
        // As the top bits of a float16 it is a 256th of its value. Adding one carries into the gap for NaN alone.
        const Ints magnitude = field(words, bit, 7, 7);
        const Ints gap = hn::And(hn::Add(magnitude, hn::Set(kInts, 0x80)), hn::Set(kInts, 0x4000));
        const Ints half = hn::Or(hn::Or(magnitude, gap), field(words, bit + 7, 1, 15));
        put(index, hn::Mul(float16_at(half, 0), hn::Set(kFloats, 256)));
      });
    default:
      return for_each_element<1>(rows, count, [&](std::int64_t index, Ints words, int bit) {
        // The exponent 0 gives zero for 2^-127, since some processors are slow with subnormals. 255 gives NaN.
        const Ints bits = field(words, bit, 8, 23);
        put_bits(index, hn::Or(bits, hn::VecFromMask(kInts, hn::Eq(bits, hn::Set(kInts, kInfinityBits)))));
      });
  }
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

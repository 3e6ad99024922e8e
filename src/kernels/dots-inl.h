// Sums of products of a weight's unsigned codes with the signed codes of activations, four to a lane. Every way is
// exact. Included once for each SIMD target that has 128-bit vectors.
#if defined(HEADRACE_KERNELS_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_DOTS_INL_H
#undef HEADRACE_KERNELS_DOTS_INL_H
#else
#define HEADRACE_KERNELS_DOTS_INL_H
#endif

#include "kernels/dot_instructions.h"
#include "kernels/unpack-inl.h"

// The constraint for a vector register.
#undef HEADRACE_VECTOR
#if HWY_ARCH_ARM_A64
#define HEADRACE_VECTOR "w"
#elif HWY_TARGET == HWY_AVX3
#define HEADRACE_VECTOR "v"
#else
#define HEADRACE_VECTOR "x"
#endif

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {

inline constexpr hn::Repartition<std::int16_t, FloatTag> kShorts;
using Shorts = hn::Vec<decltype(kShorts)>;

// The sums of neighbouring products, for codes of up to 7 bits.
HWY_INLINE Shorts pair_sums(Ints codes, Ints x) {
#if HWY_ARCH_ARM_A64
  const int8x16_t left = vreinterpretq_s8_s32(codes.raw);
  const int8x16_t right = vreinterpretq_s8_s32(x.raw);
  return Shorts(vpaddq_s16(vmull_s8(vget_low_s8(left), vget_low_s8(right)), vmull_high_s8(left, right)));
#elif HWY_TARGET == HWY_AVX3
  return Shorts{_mm512_maddubs_epi16(codes.raw, x.raw)};
#elif HWY_TARGET == HWY_AVX2
  return Shorts{_mm256_maddubs_epi16(codes.raw, x.raw)};
#else
  return Shorts{_mm_maddubs_epi16(codes.raw, x.raw)};
#endif
}

// The sums of neighbours, times `factor`.
HWY_INLINE Ints widened(Shorts sums, std::int16_t factor = 1) {
#if HWY_ARCH_ARM_A64
  return Ints(vmulq_n_s32(vpaddlq_s16(sums.raw), factor));
#elif HWY_TARGET == HWY_AVX3
  return Ints{_mm512_madd_epi16(sums.raw, hn::Set(kShorts, factor).raw)};
#elif HWY_TARGET == HWY_AVX2
  return Ints{_mm256_madd_epi16(sums.raw, hn::Set(kShorts, factor).raw)};
#else
  return Ints{_mm_madd_epi16(sums.raw, hn::Set(kShorts, factor).raw)};
#endif
}

// Each way is a class that holds the sum of one run. `add` takes the run's words in order, and `total` gives the sum of
// `(code - kSubtracted) * x`. A run can be put aside as one vector with `partial`, and taken up again with `resume`.
//
// This one adds in 16 bits for as long as those cannot overflow.
template <typename Codes>
class PairwiseDot {
 public:
  static constexpr int kSubtracted = 0;

  HWY_INLINE PairwiseDot() {}

  HWY_INLINE void add(int word, Ints codes, Ints x) {
    if constexpr (Codes::kBits == 8) {
      accumulate(word == 0, pair_sums(byte_fields(codes, 0, 4), x), low_);
      accumulate(word == 0, pair_sums(byte_fields(codes, 4, 4), x), high_);
      if (word == Codes::kRunWords - 1) total_ = hn::Add(widened(low_), widened(high_, 16));
    } else {
      accumulate(word % kSafeWords == 0, pair_sums(codes, x), low_);
      if ((word + 1) % kSafeWords == 0) total_ = word < kSafeWords ? widened(low_) : hn::Add(total_, widened(low_));
    }
  }

  HWY_INLINE Ints total() const { return total_; }

  HWY_INLINE Ints partial() const {
    static_assert(kSafeWords == Codes::kRunWords, "The whole run must be summed in one vector.");
    return hn::BitCast(kInts, low_);
  }
  HWY_INLINE void resume(Ints partial) { low_ = hn::BitCast(kShorts, partial); }

 private:
  static constexpr int kSafeWords = std::min(Codes::kRunWords, 128 >> Codes::kBits);

  static HWY_INLINE void accumulate(bool is_first, Shorts terms, Shorts& sums) {
    sums = is_first ? terms : hn::Add(sums, terms);
    // Otherwise GCC makes all of a run's products before it adds any, and runs out of registers.
    asm("" : "+" HEADRACE_VECTOR(sums.raw));
  }

  Shorts low_;
  Shorts high_;
  Ints total_;
};

// This one needs the processor's dot instruction. It is in assembly since an intrinsic would need a target of its own.
template <typename Codes>
class InstructionDot {
 public:
  // NEON's takes two signed factors.
  static constexpr int kSubtracted = HWY_ARCH_ARM_A64 && Codes::kBits == 8 ? 128 : 0;

  HWY_INLINE InstructionDot() {}

  HWY_INLINE void add(int word, Ints codes, Ints x) {
    auto sums = word == 0 ? hn::Zero(kInts).raw : total_.raw;
    if constexpr (kSubtracted != 0) codes = hn::Xor(codes, hn::BitCast(kInts, hn::Set(kBytes, kSubtracted)));
#if HWY_ARCH_ARM_A64 && defined(__ARM_FEATURE_DOTPROD)
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes.raw), "w"(x.raw));
#elif HWY_ARCH_ARM_A64
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes.raw), "w"(x.raw));
#elif HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes.raw), "v"(x.raw));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes.raw), "x"(x.raw));
#endif
    total_.raw = sums;
  }

  HWY_INLINE Ints total() const { return total_; }

  HWY_INLINE Ints partial() const { return total_; }
  HWY_INLINE void resume(Ints partial) { total_ = partial; }

 private:
  Ints total_;
};

inline constexpr bool kMayHaveDotInstruction = HWY_ARCH_ARM_A64 || HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2;

HWY_INLINE bool has_dot_instruction() {
  const DotInstructions found = dot_instructions();
  return HWY_TARGET == HWY_AVX3 ? found.avx512_vnni : HWY_TARGET == HWY_AVX2 ? found.avx_vnni : found.neon;
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

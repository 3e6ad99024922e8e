// What the two products' register tiles share. Included once for each SIMD target.
#if defined(HEADRACE_KERNELS_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_TILES_INL_H
#undef HEADRACE_KERNELS_TILES_INL_H
#else
#define HEADRACE_KERNELS_TILES_INL_H
#endif

#include <algorithm>
#include <type_traits>

#include "kernels/formats-inl.h"

// A tile's sums stay in registers only if every loop over them is unrolled.
#define HEADRACE_UNROLLED _Pragma("GCC unroll 8")

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {

inline constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;
inline constexpr std::int64_t kCacheLine = 64;

// Calls `visit` with `count`, which is from 1 to kMost, as a std::integral_constant.
template <int kMost, typename Visit>
HWY_INLINE void with_constant(std::int64_t count, const Visit& visit) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, visit);
  }
  visit(std::integral_constant<int, kMost>());
}

// Asks for a line to be brought into the second-level cache. The address need not be valid.
HWY_INLINE void prefetch(const std::byte* base, std::int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + offset), 0, 2);
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

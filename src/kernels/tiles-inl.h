// What the kernels' register tiles share. Included once for each SIMD target.
#if defined(HEADRACE_KERNELS_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_TILES_INL_H
#undef HEADRACE_KERNELS_TILES_INL_H
#else
#define HEADRACE_KERNELS_TILES_INL_H
#endif

#include <hwy/aligned_allocator.h>

#include <algorithm>
#include <new>
#include <type_traits>

#include "kernels/formats-inl.h"

// A tile's sums stay in registers only if every loop over them is unrolled.
#define HEADRACE_UNROLLED _Pragma("GCC unroll 24")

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

#if HWY_TARGET != HWY_SCALAR
template <typename Tag>
HWY_INLINE void store_sum_of_blocks(Tag tag, hn::Vec<Tag> blocks, float* totals) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    hn::StoreU(blocks, tag, totals);
  } else {
    const hn::Half<Tag> half;
    store_sum_of_blocks(half, hn::Add(hn::LowerHalf(half, blocks), hn::UpperHalf(half, blocks)), totals);
  }
}
#endif

// Writes the sum of each vector's lanes. Together they take a third of the instructions that they would apart.
HWY_INLINE void store_four_totals(Floats a, Floats b, Floats c, Floats d, float* totals) {
#if HWY_TARGET == HWY_SCALAR
  for (const Floats sum : {a, b, c, d}) *totals++ = hn::GetLane(sum);
#else
  const hn::Repartition<std::uint64_t, FloatTag> twos;
  const auto ab = hn::BitCast(twos, hn::Add(hn::InterleaveLower(kFloats, a, b), hn::InterleaveUpper(kFloats, a, b)));
  const auto cd = hn::BitCast(twos, hn::Add(hn::InterleaveLower(kFloats, c, d), hn::InterleaveUpper(kFloats, c, d)));
  const Floats lower = hn::BitCast(kFloats, hn::InterleaveLower(twos, ab, cd));
  const Floats upper = hn::BitCast(kFloats, hn::InterleaveUpper(twos, ab, cd));
  store_sum_of_blocks(kFloats, hn::Add(lower, upper), totals);
#endif
}

enum class Cache : std::uint8_t { kFirstLevel = 3, kSecondLevel = 2 };

// The address need not be valid.
template <Cache kCache>
HWY_INLINE void prefetch(const void* base, std::int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + offset), 0,
                     static_cast<int>(kCache));
}

// Called for each pair of a row, beginning at element `at`, it prefetches each line once, `distance` bytes ahead.
template <typename Format, Cache kCache>
HWY_INLINE void prefetch_pair(const std::byte* row, std::int64_t at, std::int64_t distance) {
  if (kPair * Format::kBytes < kCacheLine && at * Format::kBytes % kCacheLine != 0) return;
  for (std::int64_t line = 0; line < kPair * Format::kBytes; line += kCacheLine) {
    prefetch<kCache>(row, at * Format::kBytes + line + distance);
  }
}

// Prefetches the next block of a weight a few lines at a time, so that memory works while the current one is used.
class Lookahead {
 public:
  // The block is `rows` runs of `run_bytes`, `stride_bytes` apart. It is covered after `turns` calls of advance().
  Lookahead(const std::byte* base, std::int64_t offset, std::int64_t rows, std::int64_t run_bytes,
            std::int64_t stride_bytes, std::int64_t turns)
      : base_(base), row_(offset), stride_bytes_(stride_bytes) {
    const bool aligned = ((reinterpret_cast<std::intptr_t>(base) + offset) | stride_bytes) % kCacheLine == 0;
    const std::int64_t lines_per_row = (run_bytes + kCacheLine - 1) / kCacheLine + (aligned ? 0 : 1);
    run_bytes_ = lines_per_row * kCacheLine;
    lines_left_ = rows * lines_per_row;
    lines_per_turn_ = (lines_left_ + turns - 1) / turns;
  }

  HWY_INLINE void advance() {
    const std::int64_t lines = std::min(lines_per_turn_, lines_left_);
    lines_left_ -= lines;
    for (std::int64_t line = 0; line < lines; ++line) {
      prefetch<Cache::kSecondLevel>(base_, row_ + column_);
      column_ += kCacheLine;
      if (column_ == run_bytes_) {
        column_ = 0;
        row_ += stride_bytes_;
      }
    }
  }

 private:
  const std::byte* base_;
  std::int64_t row_;
  std::int64_t column_ = 0;
  std::int64_t stride_bytes_;
  std::int64_t run_bytes_;
  std::int64_t lines_left_;
  std::int64_t lines_per_turn_;
};

// Vectors on the heap, with no initial values.
class Vectors {
 public:
  explicit Vectors(std::int64_t count)
      : values_(hwy::AllocateAligned<float>(std::max<std::int64_t>(count, 1) * kLanes)) {
    if (!values_) throw std::bad_alloc();
  }
  HWY_INLINE Floats* data() const { return reinterpret_cast<Floats*>(values_.get()); }

 private:
  hwy::AlignedFreeUniquePtr<float[]> values_;
};

constexpr std::int64_t pieces(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

// Calls `visit(x, y)` on about `slab_rows` of their rows at a time. All slabs but the last are whole tiles.
template <typename Visit>
void for_each_slab(const ConstMatrix& x, const Matrix& y, std::int64_t slab_rows, std::int64_t tile_rows,
                   const Visit& visit) {
  const std::int64_t slab = pieces(pieces(x.rows, pieces(x.rows, slab_rows)), tile_rows) * tile_rows;
  for (std::int64_t i = 0; i < x.rows; i += slab) {
    const std::int64_t rows = std::min(slab, x.rows - i);
    visit(ConstMatrix{x.data + i * x.row_stride, rows, x.columns, x.row_stride},
          Matrix{y.data + i * y.row_stride, rows, y.columns, y.row_stride});
  }
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

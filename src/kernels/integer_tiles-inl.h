// What the integer products share. Included once for each SIMD target that has 128-bit vectors.
//
// Each output is the sum of its groups' terms in order, and `add_group` makes every term. So its bits are the same
// wherever it lies in a tile, and however many rows of x share the product.
#if defined(HEADRACE_KERNELS_INTEGER_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_INTEGER_TILES_INL_H
#undef HEADRACE_KERNELS_INTEGER_TILES_INL_H
#else
#define HEADRACE_KERNELS_INTEGER_TILES_INL_H
#endif

#include <unistd.h>

#include "kernels/dots-inl.h"
#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {

inline constexpr int kStripGroups = RoundedMatrix::kStripGroups;
inline constexpr int kStripValues = RoundedMatrix::kStripValues;
// With several rows of x, a strip of this many tiles of the weight is unpacked into the first-level cache. It meets a
// slab of x, kTileRows at a time.
inline constexpr int kTiles = kHas32Registers ? 2 : 1;
inline constexpr int kTileRows = 4;
inline constexpr std::int64_t kSlabRows = 128;

using Strip = WeightGroup[kStripGroups][kTiles];

// Adds the terms of one group. The rows of `x` are those of a strip. `weights[tile]` is as a WeightGroup.
template <typename Codes, typename Dot, int kRows, int kWide, typename Tiles>
HWY_INLINE void add_group(const RoundedGroup* x, const Tiles& weights, Floats (&sums)[kRows][kWide]) {
  Floats terms[kRows][kWide];
  HEADRACE_UNROLLED
  for (int run = 0; run < Codes::kRuns; ++run) {
    Dot dots[kRows][kWide];
    HEADRACE_UNROLLED
    for (int step = 0; step < Codes::kRunWords; ++step) {
      const int word = run * Codes::kRunWords + step;
      HEADRACE_UNROLLED
      for (int row = 0; row < kRows; ++row) {
        std::int32_t four = 0;
        std::memcpy(&four, x[row * kStripGroups].codes + 4 * word, sizeof four);
        HEADRACE_UNROLLED
        for (int tile = 0; tile < kWide; ++tile)
          dots[row][tile].add(step, weights[tile].words[word], hn::Set(kInts, four));
      }
    }
    HEADRACE_UNROLLED
    for (int row = 0; row < kRows; ++row) {
      const RoundedGroup& group = x[row * kStripGroups];
      const Floats x_sum = hn::Set(kFloats, Codes::kRuns == 1 ? group.sum : group.half_sums[run]);
      HEADRACE_UNROLLED
      for (int tile = 0; tile < kWide; ++tile) {
        Floats dot = hn::ConvertTo(kFloats, dots[row][tile].total());
        // With codes of up to 8 bits these are integers below 2^24, so nothing is lost.
        constexpr int kZero = Codes::kZero - Dot::kSubtracted;
        if constexpr (kZero != 0) dot = hn::NegMulAdd(hn::Set(kFloats, kZero), x_sum, dot);
        Floats& term = terms[row][tile];
        term = run == 0 ? hn::Mul(dot, weights[tile].scales[run]) : hn::MulAdd(dot, weights[tile].scales[run], term);
        if constexpr (Codes::kHasOffsets) term = hn::MulAdd(x_sum, weights[tile].offsets[run], term);
        if (run == Codes::kRuns - 1) sums[row][tile] = hn::MulAdd(term, hn::Set(kFloats, group.scale), sums[row][tile]);
      }
    }
  }
}

// Where `count` rows begin, from row `first` on. The weight's last row stands in for any beyond it.
HWY_INLINE void find_rows(const CodeRows& weight, std::int64_t first, int count, const std::byte** rows) {
  for (int row = 0; row < count; ++row)
    rows[row] = weight.data + std::min(first + row, weight.rows - 1) * weight.stride;
}

// Adds the sums of a tile that begins at row `first`, which may be beyond the weight, to a row of y.
HWY_INLINE void add_outputs(Floats sums, const CodeRows& weight, std::int64_t first, float* y) {
  if (weight.outputs == nullptr && first + kLanes <= weight.rows) {
    return hn::StoreU(hn::Add(hn::LoadU(kFloats, y + first), sums), kFloats, y + first);
  }
  HWY_ALIGN float lanes[kLanes];
  hn::Store(sums, kFloats, lanes);
  for (std::int64_t row = first; row < std::min(first + kLanes, weight.rows); ++row) {
    y[weight.outputs == nullptr ? row : weight.outputs[row]] += lanes[row - first];
  }
}

// A tile reads a little of each of its rows in turn, which no processor foresees well. So while it is used, the bytes
// that follow it are prefetched in the order in which they lie. This does one group's share.
template <int kShareBytes, Cache kCache = Cache::kSecondLevel>
HWY_INLINE void prefetch_share(const std::byte* base, std::int64_t& offset) {
  HEADRACE_UNROLLED
  for (int line = 0; line < kShareBytes; line += kCacheLine) prefetch<kCache>(base, offset + line);
  offset += kShareBytes;
}

// Whether a tile and the next fit in the first-level cache, with an eighth of it left for x. If they do not,
// prefetching into that cache evicts the tile that is in use, and can halve the speed. Some systems report a size of 0.
HWY_INLINE bool two_tiles_fit(std::int64_t row_bytes) {
  static const std::int64_t cache_bytes = std::max<std::int64_t>(32 << 10, sysconf(_SC_LEVEL1_DCACHE_SIZE));
  return 2 * kLanes * row_bytes <= cache_bytes / 8 * 7;
}

template <typename Codes>
HWY_INLINE void keep(const WeightGroup& group, WeightGroup& kept) {
  HEADRACE_UNROLLED
  for (int word = 0; word < kGroupWords; ++word) kept.words[word] = group.words[word];
  HEADRACE_UNROLLED
  for (int run = 0; run < Codes::kRuns; ++run) {
    kept.scales[run] = group.scales[run];
    if constexpr (Codes::kHasOffsets) kept.offsets[run] = group.offsets[run];
  }
}

// The sums run on from the totals, or with kApart are made from zero and then added to them.
template <typename Codes, typename Dot, int kRows, bool kApart>
HWY_INLINE void multiply_tile(const RoundedGroup* x, const Strip& strip, std::int64_t groups,
                              Floats (*totals)[kTiles]) {
  Floats sums[kRows][kTiles];
  HEADRACE_UNROLLED
  for (int at = 0; at < kRows * kTiles; ++at) {
    sums[at / kTiles][at % kTiles] = kApart ? hn::Zero(kFloats) : totals[at / kTiles][at % kTiles];
  }
  for (std::int64_t group = 0; group < groups; ++group) add_group<Codes, Dot>(x + group, strip[group], sums);
  HEADRACE_UNROLLED
  for (int at = 0; at < kRows * kTiles; ++at) {
    Floats& total = totals[at / kTiles][at % kTiles];
    total = kApart ? hn::Add(total, sums[at / kTiles][at % kTiles]) : sums[at / kTiles][at % kTiles];
  }
}

template <typename Codes, typename Dot, bool kApart = false>
HWY_FLATTEN HWY_NOINLINE void multiply_strip(const RoundedGroup* x, std::int64_t rows, const Strip& strip,
                                             std::int64_t groups, Floats (*totals)[kTiles]) {
  std::int64_t row = 0;
  for (; row + kTileRows <= rows; row += kTileRows) {
    multiply_tile<Codes, Dot, kTileRows, kApart>(x + row * kStripGroups, strip, groups, totals + row);
  }
  for (; row + 2 <= rows; row += 2)
    multiply_tile<Codes, Dot, 2, kApart>(x + row * kStripGroups, strip, groups, totals + row);
  if (row < rows) multiply_tile<Codes, Dot, 1, kApart>(x + row * kStripGroups, strip, groups, totals + row);
}

using MultiplyStrip = void (*)(const RoundedGroup*, std::int64_t, const Strip&, std::int64_t, Floats (*)[kTiles]);

// The rows of x that are taken at a time.
HWY_INLINE std::int64_t slab_rows_of(const RoundedMatrix& x) {
  return std::min(x.rows(), pieces(pieces(x.rows(), pieces(x.rows(), kSlabRows)), kTileRows) * kTileRows);
}

// Fills a strip from the tiles that begin at the weight's row `first`, and whose rows are `rows`. It is called for the
// columns in order. The two steps are passed as pointers, so that formats share the code that they can.
using UnpackStrip = void (*)(void* source, std::int64_t first, const std::byte* const* rows, std::int64_t column,
                             std::int64_t groups, std::int64_t& ahead, Strip& strip);

inline HWY_NOINLINE void multiply_in_strips(const RoundedMatrix& x, const CodeRows& weight, const Matrix& y,
                                            void* source, UnpackStrip unpack, MultiplyStrip multiply) {
  constexpr int kWeightRows = kTiles * kLanes;
  const std::int64_t slab_rows = slab_rows_of(x);
  Strip strip;
  Floats totals[kSlabRows][kTiles];
  const std::byte* rows[kWeightRows];
  for (std::int64_t slab = 0; slab < x.rows(); slab += slab_rows) {
    const std::int64_t count = std::min(slab_rows, x.rows() - slab);
    for (std::int64_t first = 0; first < weight.rows; first += kWeightRows) {
      find_rows(weight, first, kWeightRows, rows);
      std::int64_t ahead = kWeightRows * weight.stride;
      for (std::int64_t row = 0; row < count; ++row) {
        for (Floats& total : totals[row]) total = hn::Zero(kFloats);
      }
      for (std::int64_t column = 0; column < x.columns(); column += kStripValues) {
        const std::int64_t groups = std::min<std::int64_t>(kStripValues, x.columns() - column) / kGroupValues;
        unpack(source, first, rows, column, groups, ahead, strip);
        multiply(x.groups(slab, column), count, strip, groups, totals);
      }
      for (std::int64_t row = 0; row < count; ++row) {
        for (int tile = 0; tile < kTiles; ++tile) {
          add_outputs(totals[row][tile], weight, first + tile * kLanes, y.data + (slab + row) * y.row_stride);
        }
      }
    }
  }
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// y += x @ weight.T, for rounded activations and a weight in a block type.
//
// Each output is the sum of its groups' terms in order, and `add_group` makes every term. So its bits are the same
// wherever it lies in a tile, and whichever of the two products it goes through.
#include <algorithm>
#include <stdexcept>

#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_integer.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
#include "kernels/dots-inl.h"
#include "kernels/unpack_large-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

constexpr int kStripGroups = RoundedMatrix::kStripGroups;
constexpr int kStripValues = RoundedMatrix::kStripValues;
// With several rows of x, a strip of this many tiles of the weight is unpacked into the first-level cache. It meets a
// slab of x, kTileRows at a time.
constexpr int kTiles = kHas32Registers ? 2 : 1;
constexpr int kTileRows = 4;
constexpr std::int64_t kSlabRows = 128;

using Strip = WeightGroup[kStripGroups][kTiles];

// Adds the terms of one group. The rows of `x` are those of a strip.
template <typename Codes, typename Dot, int kRows, int kWide>
HWY_INLINE void add_group(const RoundedGroup* x, const WeightGroup* weights, Floats (&sums)[kRows][kWide]) {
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
        // These are integers below 2^24, so nothing is lost.
        if constexpr (Codes::kZero != Dot::kSubtracted) dot = hn::NegMulAdd(hn::Set(kFloats, Codes::kZero), x_sum, dot);
        Floats& term = terms[row][tile];
        term = run == 0 ? hn::Mul(dot, weights[tile].scales[run]) : hn::MulAdd(dot, weights[tile].scales[run], term);
        if constexpr (Codes::kHasOffsets) term = hn::MulAdd(x_sum, weights[tile].offsets[run], term);
        if (run == Codes::kRuns - 1) sums[row][tile] = hn::MulAdd(term, hn::Set(kFloats, group.scale), sums[row][tile]);
      }
    }
  }
}

// Where `count` rows begin, from row `first` on. The weight's last row stands in for any beyond it.
HWY_INLINE void find_rows(const BlockMatrix& weight, std::int64_t first, int count, const std::byte** rows) {
  for (int row = 0; row < count; ++row)
    rows[row] = weight.data + std::min(first + row, weight.rows - 1) * weight.stride;
}

// Adds the sums of a tile that begins at row `first`, which may be beyond the weight, to a row of y.
HWY_INLINE void add_outputs(Floats sums, const BlockMatrix& weight, std::int64_t first, float* y) {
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
// that follow it are prefetched in the order in which they lie. This does one group's share, for `kRows` rows.
template <BlockType kType, int kRows>
HWY_INLINE void prefetch_share(const std::byte* base, std::int64_t& offset) {
  constexpr int kShareBytes = kRows * layout_of(kType).bytes * kGroupValues / layout_of(kType).values;
  HEADRACE_UNROLLED
  for (int line = 0; line < kShareBytes; line += kCacheLine) prefetch<Cache::kFirstLevel>(base, offset + line);
  offset += kShareBytes;
}

// One row of x meets each group in registers.
template <BlockType kType, typename Dot>
HWY_FLATTEN HWY_NOINLINE void multiply_one_row(const RoundedMatrix& x, const BlockMatrix& weight, float* y) {
  constexpr BlockLayout kLayout = layout_of(kType);
  const std::int64_t row_bytes = x.columns() / kLayout.values * kLayout.bytes;
  const std::byte* rows[kLanes];
  for (std::int64_t first = 0; first < weight.rows; first += kLanes) {
    find_rows(weight, first, kLanes, rows);
    std::int64_t ahead = (first + kLanes) * weight.stride;
    const RoundedGroup* groups = x.groups(0, 0);
    Floats sums[1][1] = {{hn::Zero(kFloats)}};
    for (std::int64_t offset = 0; offset < row_bytes; offset += kLayout.bytes) {
      Unpacker<kType>::unpack({rows, offset}, [&](int index, const WeightGroup& group) {
        prefetch_share<kType, kLanes>(weight.data, ahead);
        add_group<typename Unpacker<kType>::Codes, Dot>(groups + index, &group, sums);
        // Otherwise GCC puts a whole block's prefetches first, and memory idles during the arithmetic.
        asm volatile("" : "+r"(ahead), "+" HEADRACE_VECTOR(sums[0][0].raw));
      });
      groups += kLayout.values / kGroupValues;
    }
    add_outputs(sums[0][0], weight, first, y);
  }
}

// Unpacks `groups` groups from `column` on, and prefetches as many from `ahead` on.
template <BlockType kType>
HWY_FLATTEN HWY_NOINLINE void unpack_strip(const std::byte* const* rows, std::int64_t column, std::int64_t groups,
                                           std::int64_t& ahead, Strip& strip) {
  using Codes = typename Unpacker<kType>::Codes;
  constexpr BlockLayout kLayout = layout_of(kType);
  std::int64_t next = ahead;
  for (int tile = 0; tile < kTiles; ++tile) {
    TileBlock block{rows + tile * kLanes, column / kLayout.values * kLayout.bytes};
    for (int first = 0; first < groups; first += kLayout.values / kGroupValues, block.offset += kLayout.bytes) {
      Unpacker<kType>::unpack(block, [&](int index, const WeightGroup& group) {
        prefetch_share<kType, kLanes>(rows[0], next);
        WeightGroup& kept = strip[first + index][tile];
        HEADRACE_UNROLLED
        for (int word = 0; word < kGroupWords; ++word) kept.words[word] = group.words[word];
        HEADRACE_UNROLLED
        for (int run = 0; run < Codes::kRuns; ++run) {
          kept.scales[run] = group.scales[run];
          if constexpr (Codes::kHasOffsets) kept.offsets[run] = group.offsets[run];
        }
        asm volatile("" : "+r"(next), "+m"(kept));  // As in multiply_one_row.
      });
    }
  }
  ahead = next;
}

template <typename Codes, typename Dot, int kRows>
HWY_INLINE void multiply_tile(const RoundedGroup* x, const Strip& strip, std::int64_t groups,
                              Floats (*totals)[kTiles]) {
  Floats sums[kRows][kTiles];
  HEADRACE_UNROLLED
  for (int at = 0; at < kRows * kTiles; ++at) sums[at / kTiles][at % kTiles] = totals[at / kTiles][at % kTiles];
  for (std::int64_t group = 0; group < groups; ++group) add_group<Codes, Dot>(x + group, strip[group], sums);
  HEADRACE_UNROLLED
  for (int at = 0; at < kRows * kTiles; ++at) totals[at / kTiles][at % kTiles] = sums[at / kTiles][at % kTiles];
}

template <typename Codes, typename Dot>
HWY_FLATTEN HWY_NOINLINE void multiply_strip(const RoundedGroup* x, std::int64_t rows, const Strip& strip,
                                             std::int64_t groups, Floats (*totals)[kTiles]) {
  std::int64_t row = 0;
  for (; row + kTileRows <= rows; row += kTileRows) {
    multiply_tile<Codes, Dot, kTileRows>(x + row * kStripGroups, strip, groups, totals + row);
  }
  for (; row + 2 <= rows; row += 2) multiply_tile<Codes, Dot, 2>(x + row * kStripGroups, strip, groups, totals + row);
  if (row < rows) multiply_tile<Codes, Dot, 1>(x + row * kStripGroups, strip, groups, totals + row);
}

// The two steps are passed as pointers, so that types share the code that they can.
using UnpackStrip = decltype(&unpack_strip<BlockType::kQ40>);
using MultiplyStrip = void (*)(const RoundedGroup*, std::int64_t, const Strip&, std::int64_t, Floats (*)[kTiles]);

HWY_NOINLINE void multiply_in_strips(const RoundedMatrix& x, const BlockMatrix& weight, const Matrix& y,
                                     UnpackStrip unpack, MultiplyStrip multiply) {
  constexpr int kWeightRows = kTiles * kLanes;
  const std::int64_t slab_rows = pieces(pieces(x.rows(), pieces(x.rows(), kSlabRows)), kTileRows) * kTileRows;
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
        unpack(rows, column, groups, ahead, strip);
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

template <template <typename> class Dot>
void multiply(const RoundedMatrix& x, const BlockMatrix& weight, const Matrix& y) {
  with_block_type(weight.type, [&](auto type) {
    using Codes = typename Unpacker<type>::Codes;
    if (x.rows() == 1) return multiply_one_row<type, Dot<Codes>>(x, weight, y.data);
    multiply_in_strips(x, weight, y, unpack_strip<type>, multiply_strip<Codes, Dot<Codes>>);
  });
}

}  // namespace

bool has_integer_kernels() { return true; }

void add_rounded_products(const RoundedMatrix& x, const BlockMatrix& weight, const Matrix& y) {
  if constexpr (kMayHaveDotInstruction) {
    if (has_dot_instruction()) return multiply<InstructionDot>(x, weight, y);
  }
  multiply<PairwiseDot>(x, weight, y);
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#else
// Without vectors, integers are no faster than the exact product.
namespace headrace::simd::HWY_NAMESPACE {

bool has_integer_kernels() { return false; }

void add_rounded_products(const RoundedMatrix& /*x*/, const BlockMatrix& /*weight*/, const Matrix& /*y*/) {
  throw std::logic_error("This processor has no integer kernels.");
}

}  // namespace headrace::simd::HWY_NAMESPACE
#endif

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(has_integer_kernels);
HWY_EXPORT(add_rounded_products);

bool has_integer_kernels() { return HWY_DYNAMIC_DISPATCH(has_integer_kernels)(); }

void add_rounded_products(const RoundedMatrix& x, const BlockMatrix& weight, const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(add_rounded_products)(x, weight, y);
}

}  // namespace headrace::simd
#endif

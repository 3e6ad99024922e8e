// y += x @ weight, as sums of the weight's rows.
//
// Each output takes its terms one by one in the order of those rows, so it does not matter where a call ends.
#include <algorithm>

#include "kernels/simd.h"
#include "kernels/stored_matrix.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_in_out.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

// Up to this many rows of x meet the weight straight from memory, kStreams of its rows at a time.
constexpr int kMostDirectRows = kHas32Registers ? 4 : 2;
constexpr int kStreams = 4;
// How far ahead they are prefetched into the first-level cache, and into the second.
constexpr std::int64_t kNearBytes = 512;
constexpr std::int64_t kFarRows = 8;

// For more, a block of kDepth by kWidth is widened into the first-level cache, and meets kTileRows at a time.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kHas32Registers ? 4 : 2;
constexpr std::int64_t kTileWidth = kTileVectors * kLanes;
constexpr std::int64_t kWidth = 64;
constexpr std::int64_t kDepth = 96;
constexpr std::int64_t kRowsPerTurn = 4;
// Each block of the weight passes over all the rows of x and of y in a slab, which is slower for longer ones.
constexpr std::int64_t kSlabRows = 264;

// Stands in for the last few columns of y, as rows of kColumns, and writes them back when it goes.
template <int kRows, std::int64_t kColumns>
struct PaddedOutputs {
  explicit PaddedOutputs(const Matrix& outputs) : y(outputs) {
    for (int i = 0; i < kRows; ++i) std::copy_n(y.data + i * y.row_stride, y.columns, data + i * kColumns);
  }
  PaddedOutputs(const PaddedOutputs&) = delete;
  PaddedOutputs& operator=(const PaddedOutputs&) = delete;
  ~PaddedOutputs() {
    for (int i = 0; i < kRows; ++i) std::copy_n(data + i * kColumns, y.columns, y.data + i * y.row_stride);
  }

  Matrix y;
  float data[kRows * kColumns] = {};
};

template <typename Format, int kRows, int kTerms>
HWY_INLINE void add_stored_pairs(const Floats (&factors)[kRows][kTerms], const std::byte* stored,
                                 std::int64_t row_bytes, float* y, std::int64_t y_stride) {
  Floats sums[kRows][2];
  HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
    sums[i][0] = hn::LoadU(kFloats, y + i * y_stride);
    sums[i][1] = hn::LoadU(kFloats, y + i * y_stride + kLanes);
  }
  HEADRACE_UNROLLED for (int k = 0; k < kTerms; ++k) {
    Floats first;
    Floats second;
    Format::widen(stored + k * row_bytes, first, second);
    HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
      sums[i][0] = hn::MulAdd(factors[i][k], first, sums[i][0]);
      sums[i][1] = hn::MulAdd(factors[i][k], second, sums[i][1]);
    }
  }
  HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
    hn::StoreU(sums[i][0], kFloats, y + i * y_stride);
    hn::StoreU(sums[i][1], kFloats, y + i * y_stride + kLanes);
  }
}

// Adds the terms of kTerms rows of the weight, from `row` on.
template <typename Format, int kRows, int kTerms>
HWY_INLINE void add_stored_rows(const ConstMatrix& x, const StoredMatrix& weight, std::int64_t row, const Matrix y) {
  const std::int64_t row_bytes = weight.row_stride * Format::kBytes;
  const std::byte* stored = static_cast<const std::byte*>(weight.data) + row * row_bytes;
  Floats factors[kRows][kTerms];
  HEADRACE_UNROLLED for (int k = 0; k < kTerms; ++k) {
    const float scale = row_scale(weight, row + k) * Format::kGain;
    HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
      factors[i][k] = hn::Set(kFloats, x.data[i * x.row_stride + row + k] * scale);
    }
  }
  const std::int64_t run_bytes = y.columns * Format::kBytes;
  const std::int64_t near = std::min(kNearBytes, run_bytes);
  std::int64_t at = 0;
  for (; at + kPair <= y.columns; at += kPair) {
    // Near the end of these rows, what is needed soon is the start of the next ones.
    const std::int64_t ahead = at * Format::kBytes + near < run_bytes ? near : near - run_bytes + kTerms * row_bytes;
    HEADRACE_UNROLLED for (int k = 0; k < kTerms; ++k) {
      prefetch_pair<Format, Cache::kFirstLevel>(stored + k * row_bytes, at, ahead);
      prefetch_pair<Format, Cache::kSecondLevel>(stored + k * row_bytes, at, kFarRows * row_bytes);
    }
    add_stored_pairs<Format>(factors, stored + at * Format::kBytes, row_bytes, y.data + at, y.row_stride);
  }
  if (at >= y.columns) return;
  constexpr std::int64_t kPairBytes = kPair * Format::kBytes;
  std::byte tails[kTerms * kPairBytes] = {};
  for (int k = 0; k < kTerms; ++k) {
    std::copy_n(stored + k * row_bytes + at * Format::kBytes, (y.columns - at) * Format::kBytes,
                tails + k * kPairBytes);
  }
  PaddedOutputs<kRows, kPair> padded({y.data + at, kRows, y.columns - at, y.row_stride});
  add_stored_pairs<Format>(factors, tails, kPairBytes, padded.data, kPair);
}

template <typename Format, int kRows>
void multiply_direct(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  std::int64_t row = 0;
  for (; row + kStreams <= weight.rows; row += kStreams) add_stored_rows<Format, kRows, kStreams>(x, weight, row, y);
  for (; row < weight.rows; ++row) add_stored_rows<Format, kRows, 1>(x, weight, row, y);
}

struct Block {
  alignas(kCacheLine) float values[kDepth][kWidth];
};

template <typename Format>
void fill_block(const StoredMatrix& weight, std::int64_t row, std::int64_t depth, std::int64_t first,
                std::int64_t columns, Block& block) {
  const std::int64_t row_bytes = weight.row_stride * Format::kBytes;
  const std::byte* stored = static_cast<const std::byte*>(weight.data) + row * row_bytes + first * Format::kBytes;
  for (std::int64_t k = 0; k < depth; ++k) {
    widen_padded<Format, Format::kBytes == 1>(stored + k * row_bytes, row_scale(weight, row + k) * Format::kGain,
                                              block.values[k], columns);
  }
}

template <int kRows>
HWY_NOINLINE void multiply_tile(const ConstMatrix& x, const float* weights, float* y, std::int64_t y_stride,
                                Lookahead& lookahead) {
  Floats sums[kRows][kTileVectors];
  HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
    HEADRACE_UNROLLED for (int j = 0; j < kTileVectors; ++j) sums[i][j] =
        hn::LoadU(kFloats, y + i * y_stride + j * kLanes);
  }
  for (std::int64_t k = 0; k < x.columns; ++k) {
    if (k % kRowsPerTurn == 0) lookahead.advance();
    Floats terms[kTileVectors];
    HEADRACE_UNROLLED for (int j = 0; j < kTileVectors; ++j) terms[j] =
        hn::Load(kFloats, weights + k * kWidth + j * kLanes);
    HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
      const Floats factor = hn::Set(kFloats, x.data[i * x.row_stride + k]);
      HEADRACE_UNROLLED for (int j = 0; j < kTileVectors; ++j) sums[i][j] = hn::MulAdd(factor, terms[j], sums[i][j]);
    }
  }
  HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
    HEADRACE_UNROLLED for (int j = 0; j < kTileVectors; ++j)
        hn::StoreU(sums[i][j], kFloats, y + i * y_stride + j * kLanes);
  }
}

template <int kRows>
void multiply_tiles(const ConstMatrix& x, const Block& block, const Matrix& y, Lookahead& lookahead) {
  std::int64_t at = 0;
  for (; at + kTileWidth <= y.columns; at += kTileWidth) {
    multiply_tile<kRows>(x, block.values[0] + at, y.data + at, y.row_stride, lookahead);
  }
  if (at >= y.columns) return;
  PaddedOutputs<kRows, kTileWidth> padded({y.data + at, kRows, y.columns - at, y.row_stride});
  multiply_tile<kRows>(x, block.values[0] + at, padded.data, kTileWidth, lookahead);
}

void multiply_through_blocks(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  const auto fill = with_format(weight.dtype, []<typename Format>(Format) { return &fill_block<Format>; });
  const std::int64_t width = element_bytes(weight.dtype);
  const std::int64_t row_bytes = weight.row_stride * width;
  const std::int64_t even_depth = pieces(weight.rows, pieces(weight.rows, kDepth));
  Block block;
  // A tile can be wider than what is filled, and stray subnormals there would slow it.
  if (weight.columns < kWidth) block = {};
  for (std::int64_t row = 0; row < weight.rows; row += even_depth) {
    const std::int64_t depth = std::min(even_depth, weight.rows - row);
    const std::int64_t turns = pieces(x.rows, kTileRows) * (kWidth / kTileWidth) * pieces(depth, kRowsPerTurn);
    for (std::int64_t first = 0; first < weight.columns; first += kWidth) {
      const std::int64_t columns = std::min(kWidth, weight.columns - first);
      fill(weight, row, depth, first, columns, block);
      const bool wraps = first + kWidth >= weight.columns;
      const std::int64_t next = wraps ? (row + depth) * row_bytes : row * row_bytes + (first + kWidth) * width;
      Lookahead lookahead(static_cast<const std::byte*>(weight.data), next, depth, kWidth * width, row_bytes, turns);
      for (std::int64_t i = 0; i < x.rows; i += kTileRows) {
        with_constant<kTileRows>(x.rows - i, [&](auto rows) {
          multiply_tiles<rows>({x.data + i * x.row_stride + row, rows, depth, x.row_stride}, block,
                               {y.data + i * y.row_stride + first, rows, columns, y.row_stride}, lookahead);
        });
      }
    }
  }
}

}  // namespace

void add_weighted_rows(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  if (x.rows <= kMostDirectRows) {
    return with_format(weight.dtype, [&]<typename Format>(Format) {
      with_constant<kMostDirectRows>(x.rows, [&](auto rows) { multiply_direct<Format, rows>(x, weight, y); });
    });
  }
  for_each_slab(x, y, kSlabRows, kTileRows, [&](const ConstMatrix& inputs, const Matrix& outputs) {
    multiply_through_blocks(inputs, weight, outputs);
  });
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(add_weighted_rows);

void add_weighted_rows(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(add_weighted_rows)(x, weight, y);
}

}  // namespace headrace::simd
#endif

// y += x @ weight.T, as dot products of x's rows with the weight's.
//
// Each output is summed lane by lane along its row, in the same way wherever it lies in a tile.
#include <algorithm>

#include "kernels/simd.h"
#include "kernels/stored_matrix.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_out_in.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

// Up to this many rows of x meet the weight straight from memory, kStreams of its rows at a time.
constexpr int kMostDirectRows = kHas32Registers ? 4 : 2;
constexpr int kStreams = 4;
// How far ahead they are prefetched into the first-level cache, and into the second.
constexpr std::int64_t kNearBytes = 768;
constexpr std::int64_t kFarBytes = 3072;

// For more, a block of kBlockRows by kDepth is widened into the first-level cache, and meets kTileRows at a time.
constexpr int kBlockRows = kHas32Registers ? 6 : 4;
constexpr int kTileRows = kHas32Registers ? 4 : 3;
constexpr std::int64_t kDepth = 1024;
constexpr std::int64_t kColumnsPerTurn = 4 * kLanes;
// This many rows of x, kDepth long, stay in the second-level cache.
constexpr std::int64_t kSlabRows = 132;

// The sums of a register tile: kRows of x by kOutputs of the weight.
template <int kRows, int kOutputs>
class Tile {
 public:
  HWY_INLINE Tile() { HEADRACE_UNROLLED for (Floats& sum : sums_) sum = hn::Zero(kFloats); }

  HWY_INLINE void add(int row, int output, Floats x, Floats weight) {
    sums_[row * kOutputs + output] = hn::MulAdd(x, weight, sums_[row * kOutputs + output]);
  }

  // Adds the first `outputs` totals of each row to y, times their scales.
  HWY_INLINE void finish(const float* scales, std::int64_t outputs, float* y, std::int64_t y_stride,
                         std::int64_t output_stride) const {
    float totals[kSums];
    HEADRACE_UNROLLED for (int at = 0; at < kSums; at += 4) {
      store_four_totals(sums_[at], sums_[at + 1], sums_[at + 2], sums_[at + 3], totals + at);
    }
    for (std::int64_t j = 0; j < outputs; ++j) {
      HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) y[i * y_stride + j * output_stride] +=
          totals[i * kOutputs + j] * scales[j];
    }
  }

 private:
  static constexpr int kSums = (kRows * kOutputs + 3) / 4 * 4;
  Floats sums_[kSums];
};

// The columns of x from `first` on, fewer than a pair, followed by zeros.
template <int kRows>
struct PaddedInputs {
  PaddedInputs(const ConstMatrix& x, std::int64_t first) {
    for (int i = 0; i < kRows; ++i) std::copy_n(x.data + i * x.row_stride + first, x.columns - first, data + i * kPair);
  }
  float data[kRows * kPair] = {};
};

template <typename Format, int kRows>
HWY_INLINE void add_stored_pair(const float* x, std::int64_t x_stride, const std::byte* stored, int output,
                                Tile<kRows, kStreams>& tile) {
  Floats first;
  Floats second;
  Format::widen(stored, first, second);
  HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) {
    tile.add(i, output, hn::LoadU(kFloats, x + i * x_stride), first);
    tile.add(i, output, hn::LoadU(kFloats, x + i * x_stride + kLanes), second);
  }
}

template <typename Format, int kRows>
void multiply_direct(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  const std::int64_t row_bytes = weight.row_stride * Format::kBytes;
  const std::int64_t whole = weight.columns / kPair * kPair;
  const std::int64_t tail_bytes = weight.columns % kPair * Format::kBytes;
  const PaddedInputs<kRows> last_inputs(x, whole);
  // Each stream takes its own part of the rows, since memory is read fastest in long runs.
  const std::int64_t part = pieces(weight.rows, kStreams);
  for (std::int64_t row = 0; row < part; ++row) {
    const std::int64_t outputs = pieces(weight.rows - row, part);
    const std::byte* streams[kStreams];
    HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
      streams[j] = static_cast<const std::byte*>(weight.data) + (j < outputs ? row + j * part : row) * row_bytes;
    }
    Tile<kRows, kStreams> tile;
    for (std::int64_t at = 0; at < whole; at += kPair) {
      HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
        prefetch_pair<Format, Cache::kFirstLevel>(streams[j], at, kNearBytes);
        prefetch_pair<Format, Cache::kSecondLevel>(streams[j], at, kFarBytes);
      }
      HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
        add_stored_pair<Format>(x.data + at, x.row_stride, streams[j] + at * Format::kBytes, j, tile);
      }
    }
    if (tail_bytes > 0) {
      HEADRACE_UNROLLED for (int j = 0; j < kStreams; ++j) {
        const PaddedTail tail(streams[j] + whole * Format::kBytes, tail_bytes);
        add_stored_pair<Format>(last_inputs.data, kPair, tail.bytes, j, tile);
      }
    }
    float scales[kStreams];
    for (std::int64_t j = 0; j < outputs; ++j) scales[j] = row_scale(weight, row + j * part) * Format::kGain;
    tile.finish(scales, outputs, y.data + row, y.row_stride, part);
  }
}

struct Block {
  // Rows a multiple of 4 KiB apart would compete for the same cache sets.
  alignas(kCacheLine) float values[kBlockRows][kDepth + kCacheLine / sizeof(float)];
  float scales[kBlockRows];
};

template <typename Format>
void fill_block(const StoredMatrix& weight, std::int64_t row, std::int64_t first, std::int64_t depth, Block& block) {
  for (int j = 0; j < kBlockRows; ++j) {
    const std::int64_t source = std::min(row + j, weight.rows - 1);
    const std::byte* stored =
        static_cast<const std::byte*>(weight.data) + (source * weight.row_stride + first) * Format::kBytes;
    widen_padded<Format, false>(stored, 1, block.values[j], depth);
    block.scales[j] = row_scale(weight, source) * Format::kGain;
  }
}

template <int kRows>
HWY_INLINE void add_block_vector(const float* x, std::int64_t x_stride, const Block& block, std::int64_t at,
                                 Tile<kRows, kBlockRows>& tile) {
  Floats inputs[kRows];
  HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) inputs[i] = hn::LoadU(kFloats, x + i * x_stride);
  HEADRACE_UNROLLED for (int j = 0; j < kBlockRows; ++j) {
    const Floats weights = hn::Load(kFloats, block.values[j] + at);
    HEADRACE_UNROLLED for (int i = 0; i < kRows; ++i) tile.add(i, j, inputs[i], weights);
  }
}

template <int kRows>
HWY_NOINLINE void multiply_tile(const ConstMatrix& x, const Block& block, const Matrix& y, Lookahead& lookahead) {
  const std::int64_t whole = x.columns / kLanes * kLanes;
  const PaddedInputs<kRows> last_inputs(x, whole);
  Tile<kRows, kBlockRows> tile;
  for (std::int64_t at = 0; at < whole; at += kLanes) {
    if (at % kColumnsPerTurn == 0) lookahead.advance();
    add_block_vector(x.data + at, x.row_stride, block, at, tile);
  }
  if (whole < x.columns) add_block_vector(last_inputs.data, kPair, block, whole, tile);
  tile.finish(block.scales, y.columns, y.data, y.row_stride, 1);
}

void multiply_through_blocks(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  const auto fill = with_format(weight.dtype, []<typename Format>(Format) { return &fill_block<Format>; });
  const std::int64_t width = element_bytes(weight.dtype);
  const std::int64_t row_bytes = weight.row_stride * width;
  const std::int64_t even_depth = pieces(pieces(weight.columns, pieces(weight.columns, kDepth)), kPair) * kPair;
  Block block;
  for (std::int64_t first = 0; first < weight.columns; first += even_depth) {
    const std::int64_t depth = std::min(even_depth, weight.columns - first);
    const std::int64_t turns = pieces(x.rows, kTileRows) * pieces(depth, kColumnsPerTurn);
    for (std::int64_t row = 0; row < weight.rows; row += kBlockRows) {
      fill(weight, row, first, depth, block);
      const std::int64_t outputs = std::min<std::int64_t>(kBlockRows, weight.rows - row);
      const bool wraps = row + kBlockRows >= weight.rows && first + depth < weight.columns;
      const std::int64_t next = wraps ? (first + depth) * width : (row + outputs) * row_bytes + first * width;
      Lookahead lookahead(static_cast<const std::byte*>(weight.data), next, kBlockRows, depth * width, row_bytes,
                          turns);
      for (std::int64_t i = 0; i < x.rows; i += kTileRows) {
        with_constant<kTileRows>(x.rows - i, [&](auto rows) {
          multiply_tile<rows>({x.data + i * x.row_stride + first, rows, depth, x.row_stride}, block,
                              {y.data + i * y.row_stride + row, rows, outputs, y.row_stride}, lookahead);
        });
      }
    }
  }
}

}  // namespace

void add_dot_products(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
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

HWY_EXPORT(add_dot_products);

void add_dot_products(const ConstMatrix& x, const StoredMatrix& weight, const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(add_dot_products)(x, weight, y);
}

}  // namespace headrace::simd
#endif

// y += x @ weight, for a weight of GPTQ whose rows' groups are scattered, so that each row has scales of its own.
//
// The sums run on from the values in y, row by row, so an output's bits do not depend on where the weight's rows are
// divided among calls, or on the other rows of x.
#include <hwy/aligned_allocator.h>

#include <new>
#include <vector>

#include "kernels/codecs/grouped.h"
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_scattered.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

constexpr int kMostRows = kHas32Registers ? 4 : 2;
constexpr int kVectors = 4;
constexpr std::int64_t kBlockOutputs = kVectors * kLanes;
// A block's scales and offsets come into the first-level cache for this many rows of the weight for each group.
constexpr std::int64_t kRowsPerGroup = 16;
// Those of a range of outputs stay in the second-level cache.
constexpr std::int64_t kMostFactors = 1 << 16;

// Some lines of the weight, and what meets their rows.
struct Band {
  ConstMatrix x;
  const std::int32_t* factors;  // For each row, where its group's begin among a block's.
  const std::byte* lines;
  std::int64_t line_bytes;
};

// A code under the exponent of 2^bits is the float 2^bits + code, which takes fewer instructions than converting it.
template <int kBits>
HWY_INLINE Floats raised_codes(Ints words, int first_bit) {
  const int left = 23 - kBits - first_bit;
  const Ints moved = left >= 0 ? hn::ShiftLeftSame(words, left) : hn::ShiftRightSame(words, -left);
  const Ints mask = hn::Set(kInts, ((1 << kBits) - 1) << (23 - kBits));
  return hn::BitCast(kFloats, hn::OrAnd(hn::Set(kInts, (127 + kBits) << 23), moved, mask));
}

// For each block of outputs and each group, the block's scales and then its offsets.
class Factors {
 public:
  Factors(const TransposedLayout& layout, const TransposedPlanes& planes, const EncodedRows& weight)
      : block_floats_(2 * kBlockOutputs * layout.scattered_groups) {
    const std::int64_t blocks = pieces(weight.columns, kBlockOutputs);
    values_ = hwy::AllocateAligned<float>(blocks * block_floats_);
    if (!values_) throw std::bad_alloc();
    std::vector<float> scales(blocks * kBlockOutputs);
    std::vector<float> zeros(blocks * kBlockOutputs);
    const Floats less = hn::Set(kFloats, static_cast<float>(-(1 << layout.bits)));
    for (std::int64_t group = 0; group < layout.scattered_groups; ++group) {
      widen_scales(layout.scale, planes.scales(group), weight.first_column, weight.columns, scales.data());
      planes.widen_zeros(group, weight.first_column, weight.columns, zeros.data());
      for (std::int64_t block = 0; block < blocks; ++block) {
        float* const out = values_.get() + block * block_floats_ + 2 * kBlockOutputs * group;
        for (std::int64_t at = 0; at < kBlockOutputs; at += kLanes) {
          const Floats scale = hn::LoadU(kFloats, &scales[block * kBlockOutputs + at]);
          const Floats zero = hn::LoadU(kFloats, &zeros[block * kBlockOutputs + at]);
          hn::Store(scale, kFloats, out + at);
          hn::Store(hn::Mul(hn::Sub(less, zero), scale), kFloats, out + kBlockOutputs + at);
        }
      }
    }
  }

  const float* of_block(std::int64_t block) const { return values_.get() + block * block_floats_; }

 private:
  std::int64_t block_floats_;
  hwy::AlignedFreeUniquePtr<float[]> values_;
};

// Adds a block's terms for kRows of x, from `first` on.
template <int kBits, int kRows>
HWY_INLINE void add_tile(const Band& band, std::int64_t first, const float* factors, const Matrix& y,
                         Lookahead& ahead) {
  constexpr int kLineRows = 32 / kBits;
  const float* const x = band.x.data + first * band.x.row_stride;
  const auto output = [&](int at) { return y.data + (first + at / kVectors) * y.row_stride + at % kVectors * kLanes; };
  Floats sums[kRows][kVectors];
  HEADRACE_UNROLLED
  for (int at = 0; at < kRows * kVectors; ++at) sums[at / kVectors][at % kVectors] = hn::LoadU(kFloats, output(at));
  const std::byte* line = band.lines;
  for (std::int64_t start = 0; start < band.x.columns; start += kLineRows, line += band.line_bytes) {
    ahead.advance();
    Ints words[kVectors];
    HEADRACE_UNROLLED
    for (int vector = 0; vector < kVectors; ++vector) words[vector] = load_bytes(kInts, line + vector * kLanes * 4);
    HEADRACE_UNROLLED
    for (int row = 0; row < kLineRows; ++row) {
      const float* const own = factors + band.factors[start + row];
      HEADRACE_UNROLLED
      for (int vector = 0; vector < kVectors; ++vector) {
        const Floats values =
            hn::MulAdd(raised_codes<kBits>(words[vector], row * kBits), hn::Load(kFloats, own + vector * kLanes),
                       hn::Load(kFloats, own + kBlockOutputs + vector * kLanes));
        HEADRACE_UNROLLED
        for (int i = 0; i < kRows; ++i) {
          sums[i][vector] =
              hn::MulAdd(hn::Set(kFloats, x[i * band.x.row_stride + start + row]), values, sums[i][vector]);
        }
      }
    }
  }
  HEADRACE_UNROLLED
  for (int at = 0; at < kRows * kVectors; ++at) hn::StoreU(sums[at / kVectors][at % kVectors], kFloats, output(at));
}

template <int kBits>
HWY_FLATTEN HWY_NOINLINE void add_whole_block(const Band& band, const float* factors, const Matrix& y,
                                              Lookahead& lookahead) {
  Lookahead ahead = lookahead;  // A copy stays in registers.
  std::int64_t row = 0;
  for (; row + kMostRows <= y.rows; row += kMostRows) add_tile<kBits, kMostRows>(band, row, factors, y, ahead);
  for (; row < y.rows; ++row) add_tile<kBits, 1>(band, row, factors, y, ahead);
  lookahead = ahead;
}

// If the weight ends inside the block, this works on padded copies.
void add_block(int bits, Band band, const float* factors, const Matrix& y, Lookahead& ahead) {
  const auto add = bits == 2 ? add_whole_block<2> : bits == 4 ? add_whole_block<4> : add_whole_block<8>;
  if (y.columns == kBlockOutputs) return add(band, factors, y, ahead);
  const std::int64_t lines = band.x.columns * bits / 32;
  std::vector<std::int32_t> words(lines * kBlockOutputs);
  for (std::int64_t line = 0; line < lines; ++line) {
    std::memcpy(&words[line * kBlockOutputs], band.lines + line * band.line_bytes, y.columns * sizeof(std::int32_t));
  }
  band.lines = reinterpret_cast<const std::byte*>(words.data());
  band.line_bytes = kBlockOutputs * sizeof(std::int32_t);
  std::vector<float> sums(y.rows * kBlockOutputs);
  for (std::int64_t i = 0; i < y.rows; ++i) std::copy_n(y.data + i * y.row_stride, y.columns, &sums[i * kBlockOutputs]);
  add(band, factors, {sums.data(), y.rows, kBlockOutputs, kBlockOutputs}, ahead);
  for (std::int64_t i = 0; i < y.rows; ++i) std::copy_n(&sums[i * kBlockOutputs], y.columns, y.data + i * y.row_stride);
}

void add_range(const ConstMatrix& x, const TransposedLayout& layout, const EncodedRows& weight, const Matrix& y) {
  const TransposedPlanes planes(layout, weight);
  const Factors factors(layout, planes, weight);
  const std::int64_t blocks = pieces(weight.columns, kBlockOutputs);
  const std::int64_t depth = kRowsPerGroup * layout.scattered_groups;
  const std::int64_t lines = depth * layout.bits / 32;
  std::vector<std::int32_t> places(std::min(depth, weight.rows));
  for (std::int64_t first = 0; first < weight.rows; first += depth) {
    const std::int64_t rows = std::min(depth, weight.rows - first);
    for (std::int64_t row = 0; row < rows; ++row) {
      places[row] = static_cast<std::int32_t>(2 * kBlockOutputs * planes.group_of(first + row));
    }
    Band band{{x.data + first, x.rows, rows, x.row_stride},
              places.data(),
              planes.line(first) + weight.first_column * 4,
              planes.line_bytes()};
    // After the last band comes the first of the next range.
    const std::int64_t next = first + depth < weight.rows ? lines * band.line_bytes
                                                          : planes.line(0) - planes.line(first) + weight.columns * 4;
    Lookahead ahead(band.lines, next, lines, weight.columns * 4, band.line_bytes, blocks * lines);
    for (std::int64_t column = 0; column < weight.columns; column += kBlockOutputs, band.lines += kBlockOutputs * 4) {
      const Matrix outputs{y.data + column, y.rows, std::min(kBlockOutputs, weight.columns - column), y.row_stride};
      add_block(layout.bits, band, factors.of_block(column / kBlockOutputs), outputs, ahead);
    }
  }
}

}  // namespace

void add_scattered_products(const ConstMatrix& x, const TransposedLayout& layout, const EncodedRows& weight,
                            const Matrix& y) {
  constexpr std::int64_t kStep = 16 * kVectors;  // It is whole blocks, and whole words of zeros.
  const std::int64_t range =
      pieces(std::max<std::int64_t>(1, kMostFactors / 2 / layout.scattered_groups), kStep) * kStep;
  for (std::int64_t first = 0; first < weight.columns; first += range) {
    const std::int64_t count = std::min(range, weight.columns - first);
    add_range(x, layout, weight.with_columns(first, count), {y.data + first, y.rows, count, y.row_stride});
  }
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(add_scattered_products);

void add_scattered_products(const ConstMatrix& x, const TransposedLayout& layout, const EncodedRows& weight,
                            const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(add_scattered_products)(x, layout, weight, y);
}

}  // namespace headrace::simd
#endif

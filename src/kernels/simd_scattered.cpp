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

constexpr int kMostRows = 3;
constexpr int kVectors = kHas32Registers ? 8 : 3;
constexpr std::int64_t kBlockOutputs = kVectors * kLanes;
// A block's scales and offsets come into the first-level cache for this many rows of the weight.
constexpr std::int64_t kDepth = 128;
// Those of a range of outputs stay in the second-level cache.
constexpr std::int64_t kMostFactors = 1 << 16;

// A code under the exponent of 2^bits is the float 2^bits + code, which takes fewer instructions than converting it.
class Codes {
 public:
  HWY_INLINE explicit Codes(int bits)
      : bits_(bits),
        mask_(hn::Set(kInts, ((1 << bits) - 1) << (23 - bits))),
        exponent_(hn::Set(kInts, (127 + bits) << 23)) {}

  // By how much a code at bit `first` must move to the left.
  HWY_INLINE int shift_for(int first) const { return 23 - bits_ - first; }
  HWY_INLINE Floats as_floats(Ints shifted) const {
    return hn::BitCast(kFloats, hn::Or(hn::And(shifted, mask_), exponent_));
  }

 private:
  int bits_;
  Ints mask_;
  Ints exponent_;
};

// What is needed of one of the weight's rows.
struct Row {
  std::int64_t line;     // In bytes, from the first row's.
  std::int64_t factors;  // In floats, from the block's first.
  int shift;
};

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

// Adds a block's terms for some rows of the weight.
template <int kRows>
HWY_INLINE void add_block(const float* x, std::int64_t x_stride, std::span<const Row> rows, const std::byte* lines,
                          const float* factors, int bits, float* y, std::int64_t y_stride, Lookahead& ahead) {
  const Codes codes(bits);
  Floats sums[kRows][kVectors];
  HEADRACE_UNROLLED
  for (int at = 0; at < kRows * kVectors; ++at) {
    sums[at / kVectors][at % kVectors] = hn::LoadU(kFloats, y + at / kVectors * y_stride + at % kVectors * kLanes);
  }
  for (const Row& row : rows) {
    ahead.advance();
    const float* const own = factors + row.factors;
    const auto add_terms = [&](const auto& move) {
      HEADRACE_UNROLLED
      for (int vector = 0; vector < kVectors; ++vector) {
        const Ints words = load_bytes(kInts, lines + row.line + vector * kLanes * sizeof(std::int32_t));
        const Floats values = hn::MulAdd(codes.as_floats(move(words)), hn::Load(kFloats, own + vector * kLanes),
                                         hn::Load(kFloats, own + kBlockOutputs + vector * kLanes));
        HEADRACE_UNROLLED
        for (int i = 0; i < kRows; ++i)
          sums[i][vector] = hn::MulAdd(hn::Set(kFloats, x[i * x_stride]), values, sums[i][vector]);
      }
    };
    if (const int left = codes.shift_for(row.shift); left >= 0) {
      add_terms([&](Ints words) { return hn::ShiftLeftSame(words, left); });
    } else {
      add_terms([&](Ints words) { return hn::ShiftRightSame(words, -left); });
    }
    ++x;
  }
  HEADRACE_UNROLLED
  for (int at = 0; at < kRows * kVectors; ++at) {
    hn::StoreU(sums[at / kVectors][at % kVectors], kFloats, y + at / kVectors * y_stride + at % kVectors * kLanes);
  }
}

HWY_FLATTEN HWY_NOINLINE void add_whole_block(const ConstMatrix& x, std::span<const Row> rows, const std::byte* lines,
                                              const float* factors, int bits, float* y, std::int64_t y_stride,
                                              Lookahead& lookahead) {
  Lookahead ahead = lookahead;  // A copy stays in registers.
  for (std::int64_t row = 0; row < x.rows; row += kMostRows) {
    with_constant<kMostRows>(x.rows - row, [&](auto count) {
      add_block<count>(x.data + row * x.row_stride, x.row_stride, rows, lines, factors, bits, y + row * y_stride,
                       y_stride, ahead);
    });
  }
  lookahead = ahead;
}

// The weight ends inside this block, so it works on padded copies.
void add_last_block(const ConstMatrix& x, std::vector<Row> rows, const std::byte* lines, const float* factors, int bits,
                    const Matrix& y, Lookahead& ahead) {
  std::vector<std::int32_t> words(rows.size() * kBlockOutputs);
  for (std::size_t at = 0; at < rows.size(); ++at) {
    std::memcpy(&words[at * kBlockOutputs], lines + rows[at].line, y.columns * sizeof(std::int32_t));
    rows[at].line = static_cast<std::int64_t>(at * kBlockOutputs * sizeof(std::int32_t));
  }
  std::vector<float> sums(y.rows * kBlockOutputs);
  for (std::int64_t row = 0; row < y.rows; ++row)
    std::copy_n(y.data + row * y.row_stride, y.columns, &sums[row * kBlockOutputs]);
  add_whole_block(x, rows, reinterpret_cast<const std::byte*>(words.data()), factors, bits, sums.data(), kBlockOutputs,
                  ahead);
  for (std::int64_t row = 0; row < y.rows; ++row)
    std::copy_n(&sums[row * kBlockOutputs], y.columns, y.data + row * y.row_stride);
}

void add_range(const ConstMatrix& x, const TransposedLayout& layout, const EncodedRows& weight, const Matrix& y) {
  const TransposedPlanes planes(layout, weight);
  const Factors factors(layout, planes, weight);
  const std::int64_t blocks = pieces(weight.columns, kBlockOutputs);
  const std::int64_t depth_lines = kDepth * layout.bits / 32;
  std::vector<Row> rows;
  for (std::int64_t first = 0; first < weight.rows; first += kDepth) {
    rows.resize(std::min(kDepth, weight.rows - first));
    for (std::int64_t at = 0; at < std::ssize(rows); ++at) {
      rows[at] = {planes.line(first + at) - planes.line(first), 2 * kBlockOutputs * planes.group_of(first + at),
                  planes.shift(first + at)};
    }
    const ConstMatrix inputs{x.data + first, x.rows, std::ssize(rows), x.row_stride};
    const std::byte* const lines = planes.line(first) + weight.first_column * sizeof(std::int32_t);
    Lookahead ahead(lines, depth_lines * planes.line_bytes(), depth_lines, weight.columns * 4, planes.line_bytes(),
                    blocks * kDepth);
    for (std::int64_t block = 0, column = 0; block < blocks; ++block, column += kBlockOutputs) {
      const std::byte* const own = lines + column * sizeof(std::int32_t);
      if (const std::int64_t left = weight.columns - column; left < kBlockOutputs) {
        add_last_block(inputs, rows, own, factors.of_block(block), layout.bits,
                       {y.data + column, y.rows, left, y.row_stride}, ahead);
      } else {
        add_whole_block(inputs, rows, own, factors.of_block(block), layout.bits, y.data + column, y.row_stride, ahead);
      }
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

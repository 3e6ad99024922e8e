// y += x @ weight, for a weight of GPTQ whose rows' groups may be scattered, so that each row has scales of its own.
//
// It goes down the whole weight for one block of outputs at a time, with the block's scales for every group in the
// first-level cache. The sums run on from the values in y, row by row, so an output's bits do not depend on where the
// weight's rows are divided among calls.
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
constexpr int kGroupVectors = 8;  // Of a block's factors, for each group.

// A block's part of all the lines, and what meets their rows.
template <int kVectors>
struct Block {
  static constexpr std::int64_t kOutputs = kVectors * kLanes;
  static constexpr std::int64_t kBytes = 4 * kOutputs;
  static constexpr std::int64_t kLinesAhead = 64 / kVectors;
  // Short runs also go to the first-level cache, where all lines may share one set of eight places.
  static constexpr bool kIsShort = kBytes <= 2 * kCacheLine;
  static constexpr std::int64_t kNearLines = 4;

  // Also prefetches those that come some lines later, which after the last line are the next block's.
  HWY_INLINE void load_words(std::int64_t line, Ints (&words)[kVectors]) const {
    const std::int64_t later = line + kLinesAhead;
    const std::int64_t offset = later < lines ? later * line_bytes : (later - lines) * line_bytes + kBytes;
    HEADRACE_UNROLLED
    for (std::int64_t at = 0; at <= kBytes; at += kCacheLine) {
      const std::int64_t byte = std::min(at, kBytes - 1);
      prefetch<Cache::kSecondLevel>(first, offset + byte);
      if constexpr (kIsShort) prefetch<Cache::kFirstLevel>(first, (line + kNearLines) * line_bytes + byte);
    }
    HEADRACE_UNROLLED
    for (int at = 0; at < kVectors; ++at) words[at] = load_bytes(kInts, first + line * line_bytes + at * kLanes * 4);
  }

  ConstMatrix x;
  const std::int32_t* groups;  // Of each row.
  const Floats* factors;
  const std::byte* first;
  std::int64_t lines;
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

// For any zeros. A group's factors are the block's scales, and then its offsets.
template <int kBits>
struct WithOffsets {
  static constexpr int kVectors = kGroupVectors / 2;

  static HWY_INLINE void read_offsets(const TransposedLayout& layout, const std::byte* zeros, Floats* factors) {
    HEADRACE_UNROLLED
    for (int vector = 0; vector < kVectors; ++vector) {
      const Ints first_bits = hn::Mul(hn::Iota(kInts, vector * kLanes), hn::Set(kInts, kBits));
      Ints words = hn::Zero(kInts);
      HEADRACE_UNROLLED
      for (int word = vector * kLanes * kBits / 32; word * 32 < (vector + 1) * kLanes * kBits; ++word) {
        const auto own = static_cast<std::int32_t>(value_at<std::uint32_t>(zeros, word) + missing_from_zeros(layout));
        words = hn::IfThenElse(hn::Lt(first_bits, hn::Set(kInts, word * 32)), words, hn::Set(kInts, own));
      }
      const Floats raised = raised_codes<kBits>(words >> hn::And(first_bits, hn::Set(kInts, 31)), 0);
      factors[kVectors + vector] = hn::Neg(hn::Mul(raised, factors[vector]));
    }
  }

  static HWY_FLATTEN HWY_NOINLINE void add(Block<kVectors> block, const Matrix& y) {
    std::int64_t row = 0;
    for (; row + kMostRows <= y.rows; row += kMostRows) add_tile<kMostRows>(block, row, y);
    for (; row < y.rows; ++row) add_tile<1>(block, row, y);
  }

  // For kRows of x, from `first` on.
  template <int kRows>
  static HWY_INLINE void add_tile(const Block<kVectors>& block, std::int64_t first, const Matrix& y) {
    constexpr int kLineRows = 32 / kBits;
    const float* const x = block.x.data + first * block.x.row_stride;
    const auto output = [&](int at) {
      return y.data + (first + at / kVectors) * y.row_stride + at % kVectors * kLanes;
    };
    Floats sums[kRows][kVectors];
    HEADRACE_UNROLLED
    for (int at = 0; at < kRows * kVectors; ++at) sums[at / kVectors][at % kVectors] = hn::LoadU(kFloats, output(at));
    for (std::int64_t line = 0; line < block.lines; ++line) {
      Ints words[kVectors];
      block.load_words(line, words);
      HEADRACE_UNROLLED
      for (int step = 0; step < kLineRows; ++step) {
        const std::int64_t row = line * kLineRows + step;
        const Floats* const own = block.factors + std::int64_t{block.groups[row]} * kGroupVectors;
        HEADRACE_UNROLLED
        for (int at = 0; at < kVectors; ++at) {
          const Floats values = hn::MulAdd(raised_codes<kBits>(words[at], step * kBits), own[at], own[kVectors + at]);
          HEADRACE_UNROLLED
          for (int i = 0; i < kRows; ++i) {
            sums[i][at] = hn::MulAdd(hn::Set(kFloats, x[i * block.x.row_stride + row]), values, sums[i][at]);
          }
        }
      }
    }
    HEADRACE_UNROLLED
    for (int at = 0; at < kRows * kVectors; ++at) hn::StoreU(sums[at / kVectors][at % kVectors], kFloats, output(at));
  }
};

#if HWY_TARGET == HWY_AVX3
// For one row of x, and 4 bits whose zeros are all 8, as most checkpoints' are. A vector then holds an input's products
// with all 16 codes, and one instruction looks them up. A group's factors are only scales.
struct ByTable {
  static constexpr int kVectors = kGroupVectors;

  // Each panel has all the zeros of scattered groups. It looks at whole rows of them, so that every call for a weight
  // makes the same choice.
  static bool suits(const TransposedLayout& layout, const EncodedRows& weight, const Matrix& y) {
    if (y.rows != 1 || layout.bits != 4 || layout.scattered_groups == 0) return false;
    const std::uint32_t eights = 0x88888888 - missing_from_zeros(layout);
    std::uint32_t differing = 0;
    for (std::int64_t word = 0; word < layout.scattered_groups * weight.row_length / 8; ++word) {
      differing |= value_at<std::uint32_t>(weight.planes[kZerosPlane], word) ^ eights;
    }
    return differing == 0;
  }

  static HWY_INLINE void read_offsets(const TransposedLayout& /*layout*/, const std::byte* /*zeros*/,
                                      Floats* /*factors*/) {}

  static HWY_FLATTEN HWY_NOINLINE void add(Block<kVectors> block, const Matrix& y) {
    Floats sums[kVectors];
    HEADRACE_UNROLLED
    for (int at = 0; at < kVectors; ++at) sums[at] = hn::LoadU(kFloats, y.data + at * kLanes);
    const Floats codes = hn::Iota(kFloats, -8);
    for (std::int64_t line = 0; line < block.lines; ++line) {
      Ints words[kVectors];
      block.load_words(line, words);
      HEADRACE_UNROLLED
      for (int step = 0; step < 8; ++step) {
        const Floats* const scales = block.factors + std::int64_t{block.groups[line * 8 + step]} * kGroupVectors;
        const Floats table = hn::Mul(codes, hn::Set(kFloats, block.x.data[line * 8 + step]));
        HEADRACE_UNROLLED
        for (int at = 0; at < kVectors; ++at) {
          // The instruction reads only the low 4 bits of each index.
          const Floats products{_mm512_permutexvar_ps(hn::ShiftRightSame(words[at], 4 * step).raw, table.raw)};
          sums[at] = hn::MulAdd(products, scales[at], sums[at]);
        }
      }
    }
    HEADRACE_UNROLLED
    for (int at = 0; at < kVectors; ++at) hn::StoreU(sums[at], kFloats, y.data + at * kLanes);
  }
};
#endif

// Reads the factors of the `count` outputs from the weight's column `first` on, and prefetches the next block's.
template <typename Way>
HWY_FLATTEN HWY_NOINLINE void read_factors(const TransposedLayout& layout, const TransposedPlanes& planes,
                                           std::int64_t groups, std::int64_t first, std::int64_t count,
                                           Floats* factors) {
  constexpr std::int64_t kOutputs = Block<Way::kVectors>::kOutputs;
  std::byte padded[2][4 * kOutputs] = {};
  const auto whole = [&](const std::byte* row, int bits, std::byte* padding) {
    const std::byte* const own = row + first * bits / 8;
    for (std::int64_t at = 0; at < kOutputs * bits / 8; at += kCacheLine) {
      prefetch<Cache::kSecondLevel>(own, 2 * kOutputs * bits / 8 + at);
    }
    return count == kOutputs ? own : static_cast<const std::byte*>(std::memcpy(padding, own, pieces(count * bits, 8)));
  };
  with_format(layout.scale, [&]<typename Format>(Format) {
    for (std::int64_t group = 0; group < groups; ++group) {
      Floats* const own = factors + group * kGroupVectors;
      const std::byte* const scales = whole(planes.scales(group), 8 * Format::kBytes, padded[0]);
      for (int at = 0; at < Way::kVectors; at += 2) {
        Format::widen(scales + at * kLanes * Format::kBytes, own[at], own[at + 1]);
      }
      Way::read_offsets(layout, whole(planes.zeros(group), layout.bits, padded[1]), own);
    }
  });
}

// Where the weight ends inside a block, this works on padded copies.
template <typename Way>
void add_padded(Block<Way::kVectors> block, const Matrix& y) {
  std::vector<std::byte> words(block.lines * block.kBytes);
  for (std::int64_t line = 0; line < block.lines; ++line) {
    std::memcpy(&words[line * block.kBytes], block.first + line * block.line_bytes, 4 * y.columns);
  }
  block.first = words.data();
  block.line_bytes = block.kBytes;
  std::vector<float> padded(y.rows * block.kOutputs);
  const Matrix sums{padded.data(), y.rows, block.kOutputs, block.kOutputs};
  for (std::int64_t i = 0; i < y.rows; ++i)
    std::copy_n(y.data + i * y.row_stride, y.columns, &padded[i * sums.columns]);
  Way::add(block, sums);
  for (std::int64_t i = 0; i < y.rows; ++i)
    std::copy_n(&padded[i * sums.columns], y.columns, y.data + i * y.row_stride);
}

template <typename Way>
void add_blocks(const ConstMatrix& x, const TransposedLayout& layout, const EncodedRows& weight, const Matrix& y) {
  const TransposedPlanes planes(layout, weight);
  const std::int64_t group_count = planes.group_count(weight.rows);
  const Vectors factors(group_count * kGroupVectors);
  std::vector<std::int32_t> groups(weight.rows);
  for (std::int64_t row = 0; row < weight.rows; ++row) groups[row] = static_cast<std::int32_t>(planes.group_of(row));
  Block<Way::kVectors> block{
      x, groups.data(), factors.data(), nullptr, weight.rows * layout.bits / 32, planes.line_bytes()};
  for (std::int64_t column = 0; column < weight.columns; column += block.kOutputs) {
    const Matrix outputs{y.data + column, y.rows, std::min(block.kOutputs, weight.columns - column), y.row_stride};
    read_factors<Way>(layout, planes, group_count, weight.first_column + column, outputs.columns, factors.data());
    block.first = planes.line(0) + 4 * (weight.first_column + column);
    outputs.columns == block.kOutputs ? Way::add(block, outputs) : add_padded<Way>(block, outputs);
  }
}

}  // namespace

void add_scattered_products(const ConstMatrix& x, const TransposedLayout& layout, const EncodedRows& weight,
                            const Matrix& y) {
  // Without vectors, a block would not be whole words of zeros.
  if (kLanes == 1) return weight.codec->Codec::multiply_add(x, weight, Orientation::kInOut, y);
#if HWY_TARGET == HWY_AVX3
  if (ByTable::suits(layout, weight, y)) return add_blocks<ByTable>(x, layout, weight, y);
#endif
  if (layout.bits == 2) return add_blocks<WithOffsets<2>>(x, layout, weight, y);
  (layout.bits == 4 ? add_blocks<WithOffsets<4>> : add_blocks<WithOffsets<8>>)(x, layout, weight, y);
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

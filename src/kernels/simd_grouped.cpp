// y += x @ weight.T, for rounded activations and a weight whose codes, scales and zeros are planes of their own.
#include <stdexcept>

#include "kernels/block_tables.h"
#include "kernels/codecs/grouped.h"
#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_grouped.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
#include "kernels/integer_tiles-inl.h"
#include "kernels/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

// A table of floats from -1 to 1 becomes integers of two digits, each of 7 bits.
constexpr int kDigitBits = 7;
constexpr int kTableZero = 1 << (2 * kDigitBits - 1);
constexpr int kTableUnit = kTableZero - 1;

constexpr CodeTable digits_of(const FloatTable& values, int shift) {
  CodeTable digits{};
  for (std::size_t code = 0; code < digits.size(); ++code) {
    const auto halves = static_cast<int>(2 * (values[code] * kTableUnit + kTableZero));
    digits[code] = static_cast<std::int8_t>((halves + 1) / 2 >> shift & ((1 << kDigitBits) - 1));
  }
  return digits;
}

// It takes the indices into a table as its codes, and sums each digit of the entries apart.
template <template <typename> class Dot, const FloatTable& kValues>
class TableDot {
 public:
  static constexpr int kSubtracted = 0;

  HWY_INLINE TableDot() {}

  HWY_INLINE void add(int word, Ints indices, Ints x) {
    static constexpr CodeTable kHigh = digits_of(kValues, kDigitBits);
    static constexpr CodeTable kLow = digits_of(kValues, 0);
    high_.add(word, looked_up(kHigh, 0, indices), x);
    low_.add(word, looked_up(kLow, 0, indices), x);
  }

  HWY_INLINE Ints total() const { return hn::Add(hn::ShiftLeft<kDigitBits>(high_.total()), low_.total()); }

 private:
  Dot<Coding<kDigitBits, kGroupValues, false>> high_;
  Dot<Coding<kDigitBits, kGroupValues, false>> low_;
};

// The rows of a plane of scales or zeros. Whole pieces may be read from them: the last few are copies, with padding.
class PaddedRows {
 public:
  PaddedRows(const EncodedRows& weight, std::size_t plane)
      : grid_(weight.codec->encoding().planes[plane]),
        stride_(static_cast<std::int64_t>(grid_.stride(weight.row_length))),
        skipped_(weight.first_row % grid_.block_rows),
        last_row_(weight.rows - 1),
        data_(weight.planes[plane]) {
    const std::int64_t bytes = offset_of(last_row_) + stride_;
    tail_offset_ = stride_ % kPieceBytes == 0 ? bytes : std::max<std::int64_t>(0, bytes - stride_ - kPieceBytes);
    if (tail_offset_ == bytes) return;
    tail_.resize(bytes - tail_offset_ + kPieceBytes);
    std::copy(data_ + tail_offset_, data_ + bytes, tail_.begin());
  }

  // Finds them for the tile from the weight's row `first` on, and prefetches those of the next.
  HWY_INLINE void find(std::int64_t first, const std::byte** rows) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::int64_t offset = offset_of(std::min(first + lane, last_row_));
      rows[lane] = offset < tail_offset_ ? data_ + offset : &tail_[offset - tail_offset_];
    }
    const std::int64_t end = offset_of(first + 2 * kLanes);
    for (std::int64_t at = offset_of(first + kLanes); at <= end; at += kCacheLine) {
      prefetch<Cache::kSecondLevel>(data_, at);
    }
  }

 private:
  std::int64_t offset_of(std::int64_t row) const {
    return (grid_.block_rows == 1 ? row : (skipped_ + row) / grid_.block_rows) * stride_;
  }

  const Plane& grid_;
  std::int64_t stride_;
  std::int64_t skipped_;
  std::int64_t last_row_;
  const std::byte* data_;
  std::int64_t tail_offset_;
  std::vector<std::byte> tail_;
};

// A weight, and the scales and offsets of the tiles of it that are in use.
class Source {
 public:
  // The integers of the products are `unit` times the values that the codes stand for.
  Source(const GroupedLayout& layout, const EncodedRows& weight, float unit)
      : layout_(layout),
        first_row_(weight.first_row),
        count_(pieces(weight.row_length, layout.group_columns)),
        room_(count_ + kPieceBytes),
        scale_rows_(weight, kScalesPlane),
        vectors_(2 * kTiles * room_),
        groups_a_scale(std::max<std::int64_t>(1, layout.group_columns / kGroupValues)),
        flipped_bits(layout.codes == Codes::kInt8 ? 0x80 : 0) {
    const ScaleFactor factor = scale_factor(layout, weight);
    factor_ = factor.multiplier / factor.divisor / unit;
    if (layout.zeros != Zeros::kNone) zero_rows_.emplace(weight, kZerosPlane);
  }

  HWY_INLINE Floats* scales(int tile) const { return vectors_.data() + 2 * tile * room_; }
  HWY_INLINE Floats* offsets(int tile) const { return scales(tile) + room_; }

  HWY_FLATTEN HWY_NOINLINE void load_tile(int tile, std::int64_t first) const {
    const std::byte* rows[kLanes];
    scale_rows_.find(first, rows);
    load_scales(layout_.scale, rows, count_, factor_, scales(tile));
    if (!zero_rows_) return;
    zero_rows_->find(first, rows);
    const auto put = [&, own = scales(tile), out = offsets(tile)](std::int64_t index, Ints zeros) {
      out[index] = hn::Neg(times(own[index], zeros));
    };
    if (layout_.zeros == Zeros::kInt8) {
      return for_each_element<1>(rows, count_, [&](std::int64_t index, Ints words, int bit) {
        put(index, hn::Xor(field(words, bit, 8), hn::Set(kInts, flipped_bits)));
      });
    }
    const Ints first_bits = hn::Mul(hn::Iota(kInts, (first_row_ + first) % 32), hn::Set(kInts, layout_.bits));
    const Ints shifts = hn::And(first_bits, hn::Set(kInts, 31));
    for_each_element<4>(rows, count_, [&](std::int64_t index, Ints words, int /*bit*/) {
      put(index, field(words >> shifts, 0, layout_.bits));
    });
  }

 private:
  const GroupedLayout& layout_;
  std::int64_t first_row_;
  std::int64_t count_;
  std::int64_t room_;
  float factor_;
  PaddedRows scale_rows_;
  std::optional<PaddedRows> zero_rows_;
  Vectors vectors_;

 public:
  const std::int64_t groups_a_scale;
  const std::uint8_t flipped_bits;  // They make signed codes unsigned.
};

template <typename Summed, Codes kCodes, int kStoredBits>
struct Kind {
  using Sums = Summed;
  static constexpr int kGroupBytes = kGroupValues * kStoredBits / 8;

  // Goes through the groups of one tile's rows, from `column` on.
  class Reader {
   public:
    HWY_INLINE Reader(const Source& source, int tile, const std::byte* const* rows, std::int64_t column)
        : block_{rows, column / kGroupValues * kGroupBytes},
          span_(source.groups_a_scale),
          left_(span_ - column / kGroupValues % span_),
          scales_(source.scales(tile) + column / kGroupValues / span_ * Sums::kRuns),
          offsets_(source.offsets(tile) + column / kGroupValues / span_),
          flipped_(hn::BitCast(kInts, hn::Set(kBytes, source.flipped_bits))) {}

    HWY_INLINE void read(WeightGroup& group) {
      const auto stored = block_.load<kGroupBytes / 4>(0);
      HEADRACE_UNROLLED
      for (int word = 0; word < kGroupWords; ++word) {
        if constexpr (kStoredBits == 8) {
          group.words[word] = hn::Xor(stored[word], flipped_);
        } else {
          constexpr bool kHighFirst = kCodes == Codes::kNormalFloat4 || kCodes == Codes::kFloat4;
          const Ints codes = byte_fields(stored[word / 2], (word % 2 == 0) == kHighFirst ? 4 : 0, 4);
          group.words[word] = kCodes == Codes::kE2M1 ? looked_up(kDoubledE2M1Values, Sums::kZero, codes) : codes;
        }
      }
      HEADRACE_UNROLLED
      for (int run = 0; run < Sums::kRuns; ++run) group.scales[run] = scales_[run];
      if constexpr (Sums::kHasOffsets) group.offsets[0] = *offsets_;
      block_.offset += kGroupBytes;
      if (--left_ > 0) return;
      left_ = span_;
      scales_ += Sums::kRuns;
      ++offsets_;
    }

   private:
    TileBlock block_;
    std::int64_t span_;
    std::int64_t left_;  // Groups that the present scale has yet to serve.
    const Floats* scales_;
    const Floats* offsets_;
    Ints flipped_;
  };
};

template <typename Kind, typename Dot>
HWY_FLATTEN HWY_NOINLINE void multiply_one_row(const RoundedMatrix& x, const Source& source, const CodeRows& weight,
                                               float* y) {
  const std::byte* rows[kLanes];
  for (std::int64_t first = 0; first < weight.rows; first += kLanes) {
    source.load_tile(0, first);
    find_rows(weight, first, kLanes, rows);
    std::int64_t ahead = (first + kLanes) * weight.stride;
    typename Kind::Reader reader(source, 0, rows, 0);
    Floats sums[1][1] = {{hn::Zero(kFloats)}};
    for (const RoundedGroup& inputs : std::span(x.groups(0, 0), x.columns() / kGroupValues)) {
      prefetch_share<kLanes * Kind::kGroupBytes>(weight.data, ahead);
      WeightGroup group;
      reader.read(group);
      add_group<typename Kind::Sums, Dot>(&inputs, &group, sums);
    }
    add_outputs(sums[0][0], weight, first, y);
  }
}

template <typename Kind>
HWY_FLATTEN HWY_NOINLINE void unpack_strip(void* untyped, std::int64_t first, const std::byte* const* rows,
                                           std::int64_t column, std::int64_t groups, std::int64_t& ahead,
                                           Strip& strip) {
  const Source& source = *static_cast<const Source*>(untyped);
  std::int64_t next = ahead;
  for (int tile = 0; tile < kTiles; ++tile) {
    if (column == 0) source.load_tile(tile, first + tile * kLanes);
    typename Kind::Reader reader(source, tile, rows + tile * kLanes, column);
    for (std::int64_t group = 0; group < groups; ++group) {
      prefetch_share<kLanes * Kind::kGroupBytes>(rows[0], next);
      reader.read(strip[group][tile]);
    }
  }
  ahead = next;
}

template <typename Kind, typename Dot>
void multiply_as(const RoundedMatrix& x, const GroupedLayout& layout, const EncodedRows& weight, const Matrix& y,
                 float unit) {
  Source source(layout, weight, unit);
  const CodeRows codes{weight.planes[kCodesPlane], weight.rows, weight.row_length * layout.bits / 8, nullptr};
  if (x.rows() == 1) return multiply_one_row<Kind, Dot>(x, source, codes, y.data);
  multiply_in_strips(x, codes, y, &source, unpack_strip<Kind>, multiply_strip<typename Kind::Sums, Dot>);
}

template <template <typename> class Dot>
void multiply(const RoundedMatrix& x, const GroupedLayout& layout, const EncodedRows& weight, const Matrix& y) {
  const auto with_integers = [&]<typename Sums>(Sums) {
    multiply_as<Kind<Sums, Codes::kPacked, Sums::kBits>, Dot<Sums>>(x, layout, weight, y, 1);
  };
  const auto with_e2m1 = [&]<typename Sums>(Sums) {
    multiply_as<Kind<Sums, Codes::kE2M1, 4>, Dot<Sums>>(x, layout, weight, y, 2);
  };
  using OfTable = Kind<Coding<2 * kDigitBits, 32, false>, Codes::kNormalFloat4, 4>;
  const bool has_zeros = layout.zeros != Zeros::kNone;
  switch (layout.codes) {
    case Codes::kE2M1:
      return layout.group_columns == 16 ? with_e2m1(Coding<5, 16, false>()) : with_e2m1(Coding<5, 32, false>());
    case Codes::kNormalFloat4:
      return multiply_as<OfTable, TableDot<Dot, kNormalFloat4Values>>(x, layout, weight, y, kTableUnit);
    case Codes::kFloat4:
      return multiply_as<OfTable, TableDot<Dot, kFloat4Values>>(x, layout, weight, y, kTableUnit);
    default:
      if (layout.bits == 4)
        return has_zeros ? with_integers(Coding<4, 32, true>()) : with_integers(Coding<4, 32, false>());
      return has_zeros ? with_integers(Coding<8, 32, true>()) : with_integers(Coding<8, 32, false>());
  }
}

}  // namespace

void add_grouped_products(const RoundedMatrix& x, const GroupedLayout& layout, const EncodedRows& weight,
                          const Matrix& y) {
  if constexpr (kMayHaveDotInstruction) {
    if (has_dot_instruction()) return multiply<InstructionDot>(x, layout, weight, y);
  }
  multiply<PairwiseDot>(x, layout, weight, y);
}

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#else
namespace headrace::simd::HWY_NAMESPACE {

void add_grouped_products(const RoundedMatrix& /*x*/, const GroupedLayout& /*layout*/, const EncodedRows& /*weight*/,
                          const Matrix& /*y*/) {
  throw std::logic_error("This processor has no integer kernels.");
}

}  // namespace headrace::simd::HWY_NAMESPACE
#endif

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(add_grouped_products);

void add_grouped_products(const RoundedMatrix& x, const GroupedLayout& layout, const EncodedRows& weight,
                          const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(add_grouped_products)(x, layout, weight, y);
}

}  // namespace headrace::simd
#endif

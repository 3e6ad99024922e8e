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

// A tile's scales are loaded this many at a time, so that they stay in the first-level cache.
constexpr std::int64_t kLoadedScales = 32;

struct Factors {
  HWY_INLINE Factors() {}

  Floats scales[kLoadedScales];
  Floats offsets[kLoadedScales];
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

  // Finds element `start` for the tile from the weight's row `first` on, and prefetches a share of the next tile's.
  HWY_INLINE void find(std::int64_t first, std::int64_t start, const std::byte** rows) const {
    const auto width = static_cast<std::int64_t>(grid_.block_bytes);
    for (int lane = 0; lane < kLanes; ++lane) {
      const std::int64_t offset = offset_of(std::min(first + lane, last_row_));
      rows[lane] = (offset < tail_offset_ ? data_ + offset : &tail_[offset - tail_offset_]) + start * width;
    }
    const std::int64_t begin = offset_of(first + kLanes) + start * width * kLanes;
    const std::int64_t end = std::min(offset_of(first + 2 * kLanes), begin + kLoadedScales * width * kLanes);
    for (std::int64_t at = begin; at <= end; at += kCacheLine) {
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

// Rows that lie a multiple of 4 KiB apart share a set of the first-level cache. A set holds 8 to 12 lines, so a tile of
// 16 rows loses each line before it is done with it. This copies a run of each row to where they do not collide.
class SpreadRows {
 public:
  // These rows divide into whole runs, so no copy reads past one. A tile of 8 rows is faster without the copy.
  static constexpr bool would_collide(std::int64_t row_bytes) { return kLanes >= 16 && row_bytes % 4096 == 0; }

  HWY_INLINE SpreadRows() {}

  // Stands in for `stored` up to the end of its run. Each run must be asked for from its beginning first.
  HWY_INLINE TileBlock copy_of(const TileBlock& stored) {
    const std::int64_t offset = stored.offset % kRunBytes;
    for (int row = 0; offset == 0 && row < kLanes; ++row) {
      const std::byte* const run = stored.rows[row] + stored.offset;
      HEADRACE_UNROLLED
      for (int at = 0; at < kRunVectors; ++at) copies_[row][at] = load_bytes(kInts, run + at * sizeof(Ints));
      rows_[row] = reinterpret_cast<const std::byte*>(copies_[row]);
    }
    return {rows_, offset};
  }

 private:
  static constexpr int kRunBytes = 512;
  static constexpr int kRunVectors = kRunBytes / sizeof(Ints);

  Ints copies_[kLanes][kRunVectors + 1];  // The spare vector moves each row on to other sets.
  const std::byte* rows_[kLanes];
};

// A weight's scales and zeros.
class Source {
 public:
  // The integers of the products are `unit` times the values that the codes stand for.
  Source(const GroupedLayout& layout, const EncodedRows& weight, float unit)
      : layout_(layout),
        first_row_(weight.first_row),
        count_(pieces(weight.row_length, layout.group_columns)),
        scale_rows_(weight, kScalesPlane),
        groups_a_scale(std::max<std::int64_t>(1, layout.group_columns / kGroupValues)),
        flipped_bits(layout.codes == Codes::kInt8 ? 0x80 : 0),
        rows_collide(SpreadRows::would_collide(weight.row_length * layout.bits / 8)) {
    const ScaleFactor factor = scale_factor(layout, weight);
    factor_ = factor.multiplier / factor.divisor / unit;
    if (layout.zeros != Zeros::kNone) zero_rows_.emplace(weight, kZerosPlane);
  }

  // Loads the rows' factors from number `start` on, for the tile that begins at the weight's row `first`.
  HWY_FLATTEN HWY_NOINLINE void load(std::int64_t first, std::int64_t start, Factors& out) const {
    const std::int64_t count = std::min(kLoadedScales, count_ - start);
    const std::byte* rows[kLanes];
    scale_rows_.find(first, start, rows);
    load_scales(layout_.scale, rows, count, factor_, out.scales);
    if (!zero_rows_) return;
    zero_rows_->find(first, start, rows);
    const auto put = [&](std::int64_t index, Ints zeros) {
      out.offsets[index] = index < count ? hn::Neg(times(out.scales[index], zeros)) : hn::Zero(kFloats);
    };
    if (layout_.zeros == Zeros::kInt8) {
      return for_each_element<1>(rows, count, [&](std::int64_t index, Ints words, int bit) {
        put(index, hn::Xor(field(words, bit, 8), hn::Set(kInts, flipped_bits)));
      });
    }
    const Ints first_bits = hn::Mul(hn::Iota(kInts, (first_row_ + first) % 32), hn::Set(kInts, layout_.bits));
    const Ints shifts = hn::And(first_bits, hn::Set(kInts, 31));
    for_each_element<4>(rows, count, [&](std::int64_t index, Ints words, int /*bit*/) {
      put(index, field(words >> shifts, 0, layout_.bits));
    });
  }

 private:
  const GroupedLayout& layout_;
  std::int64_t first_row_;
  std::int64_t count_;
  float factor_;
  PaddedRows scale_rows_;
  std::optional<PaddedRows> zero_rows_;

 public:
  const std::int64_t groups_a_scale;
  const std::uint8_t flipped_bits;  // They make signed codes unsigned.
  const bool rows_collide;
};

// Goes through the groups of one tile's rows, in order.
template <typename Summed, Codes kCodes, int kStoredBits>
class Reader {
 public:
  using Sums = Summed;

  HWY_INLINE Reader() {}

  HWY_INLINE void begin(const Source& source, std::int64_t first) {
    source_ = &source;
    first_ = first;
    next_scale_ = 0;
    left_ = source.groups_a_scale;
  }

  // Calls `visit(index, group)` for a strip's groups. It prefetches as many bytes as it reads, from `ahead` on.
  template <typename Visit>
  HWY_INLINE void read(const std::byte* const* rows, std::int64_t column, std::int64_t groups, std::int64_t& ahead,
                       const Visit& visit) {
    if (next_scale_ % kLoadedScales == 0 && left_ == source_->groups_a_scale)
      source_->load(first_, next_scale_, factors_);
    std::int64_t scale = next_scale_;
    std::int64_t left = left_;
    const Ints flipped = hn::BitCast(kInts, hn::Set(kBytes, source_->flipped_bits));
    const auto use = [&](std::int64_t index, const Words<4>* pieces) {
      prefetch_share<kLanes * kGroupBytes>(rows[0], ahead);
      WeightGroup group;
      HEADRACE_UNROLLED
      for (int word = 0; word < kGroupWords; ++word) {
        group.words[word] =
            kStoredBits == 8 ? hn::Xor(pieces[word / 4][word % 4], flipped) : nibbles_of(pieces[0], word);
      }
      HEADRACE_UNROLLED
      for (int run = 0; run < Sums::kRuns; ++run) group.scales[run] = factors_.scales[scale % kLoadedScales + run];
      if constexpr (Sums::kHasOffsets) group.offsets[0] = factors_.offsets[scale % kLoadedScales];
      visit(index, group);
      scale += --left == 0 ? Sums::kRuns : 0;
      left = left == 0 ? source_->groups_a_scale : left;
    };
    TileBlock block{rows, column / kGroupValues * kGroupBytes};
    if (source_->rows_collide) block = spread_.copy_of(block);
    std::int64_t index = 0;
    // Rows may evict each other, so a cache line's worth of each is taken at once.
    for (; index + kLineGroups <= groups; index += kLineGroups, block.offset += kCacheLine) {
      Words<4> pieces[kLinePieces];
      block.load_pieces(pieces);
      HEADRACE_UNROLLED
      for (int at = 0; at < kLineGroups; ++at) use(index + at, pieces + at * kGroupPieces);
    }
    for (; index < groups; ++index, block.offset += kGroupBytes) {
      Words<4> pieces[kGroupPieces];
      block.load_pieces(pieces);
      use(index, pieces);
    }
    next_scale_ = scale;
    left_ = left;
  }

 private:
  static constexpr int kGroupBytes = kGroupValues * kStoredBits / 8;
  static constexpr int kGroupPieces = kGroupBytes / kPieceBytes;
  static constexpr int kLineGroups = kCacheLine / kGroupBytes;
  static constexpr int kLinePieces = kCacheLine / kPieceBytes;

  static HWY_INLINE Ints nibbles_of(const Words<4>& stored, int word) {
    constexpr bool kHighFirst = kCodes == Codes::kNormalFloat4 || kCodes == Codes::kFloat4;
    const Ints codes = byte_fields(stored[word / 2], (word % 2 == 0) == kHighFirst ? 4 : 0, 4);
    return kCodes == Codes::kE2M1 ? looked_up(kDoubledE2M1Values, Sums::kZero, codes) : codes;
  }

  Factors factors_;
  SpreadRows spread_;
  const Source* source_ = nullptr;
  std::int64_t first_ = 0;
  std::int64_t next_scale_ = 0;
  std::int64_t left_ = 0;  // Groups that this scale has yet to serve.
};

template <typename Reader, typename Dot>
HWY_FLATTEN HWY_NOINLINE void multiply_one_row(const RoundedMatrix& x, const Source& source, const CodeRows& weight,
                                               float* y) {
  const std::byte* rows[kLanes];
  Reader reader;
  for (std::int64_t first = 0; first < weight.rows; first += kLanes) {
    reader.begin(source, first);
    find_rows(weight, first, kLanes, rows);
    std::int64_t ahead = kLanes * weight.stride;
    Floats sums[1][1] = {{hn::Zero(kFloats)}};
    for (std::int64_t column = 0; column < x.columns(); column += kStripValues) {
      const RoundedGroup* const inputs = x.groups(0, column);
      const std::int64_t groups = std::min<std::int64_t>(kStripValues, x.columns() - column) / kGroupValues;
      reader.read(rows, column, groups, ahead, [&](std::int64_t index, const WeightGroup& group) {
        add_group<typename Reader::Sums, Dot>(inputs + index, &group, sums);
        // Otherwise GCC puts several groups' prefetches first, and memory idles during the arithmetic.
        asm volatile("" : "+r"(ahead), "+" HEADRACE_VECTOR(sums[0][0].raw));
      });
    }
    add_outputs(sums[0][0], weight, first, y);
  }
}

template <typename Reader>
struct StripReaders {
  static HWY_FLATTEN HWY_NOINLINE void unpack(void* untyped, std::int64_t first, const std::byte* const* rows,
                                              std::int64_t column, std::int64_t groups, std::int64_t& ahead,
                                              Strip& strip) {
    StripReaders& all = *static_cast<StripReaders*>(untyped);
    for (int tile = 0; tile < kTiles; ++tile) {
      if (column == 0) all.readers[tile].begin(all.source, first + tile * kLanes);
      std::int64_t next = ahead - (rows[tile * kLanes] - rows[0]);
      all.readers[tile].read(rows + tile * kLanes, column, groups, next,
                             [&](std::int64_t index, const WeightGroup& group) {
                               keep<typename Reader::Sums>(group, strip[index][tile]);
                             });
      ahead = next + (rows[tile * kLanes] - rows[0]);
    }
  }

  const Source& source;
  Reader readers[kTiles];
};

template <typename Reader, typename Dot>
void multiply_as(const RoundedMatrix& x, const GroupedLayout& layout, const EncodedRows& weight, const Matrix& y,
                 float unit) {
  const Source source(layout, weight, unit);
  const CodeRows codes{weight.planes[kCodesPlane], weight.rows, weight.row_length * layout.bits / 8, nullptr};
  if (x.rows() == 1) return multiply_one_row<Reader, Dot>(x, source, codes, y.data);
  StripReaders<Reader> readers{source};
  multiply_in_strips(x, codes, y, &readers, StripReaders<Reader>::unpack, multiply_strip<typename Reader::Sums, Dot>);
}

template <template <typename> class Dot>
void multiply(const RoundedMatrix& x, const GroupedLayout& layout, const EncodedRows& weight, const Matrix& y) {
  const auto with_integers = [&]<typename Sums>(Sums) {
    multiply_as<Reader<Sums, Codes::kPacked, Sums::kBits>, Dot<Sums>>(x, layout, weight, y, 1);
  };
  const auto with_e2m1 = [&]<typename Sums>(Sums) {
    multiply_as<Reader<Sums, Codes::kE2M1, 4>, Dot<Sums>>(x, layout, weight, y, 2);
  };
  using OfTable = Reader<Coding<2 * kDigitBits, 32, false>, Codes::kNormalFloat4, 4>;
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

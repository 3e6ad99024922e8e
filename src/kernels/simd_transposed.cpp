// y += x @ weight, for rounded activations and a weight of GPTQ or AWQ.
//
// Neighbouring outputs lie side by side in these, so a vector of words is a tile as it is. The sums run on from the
// values in y, so an output's bits do not depend on where the weight's rows are divided among calls.
#include <stdexcept>

#include "kernels/codecs/grouped.h"
#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"
#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd_transposed.cpp"
#include <hwy/foreach_target.h>

#include "kernels/tiles-inl.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
#include "kernels/integer_tiles-inl.h"
#include "kernels/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

// A block is the outputs whose 4-bit zeros fill a vector.
constexpr int kBlockTiles = 8;
constexpr int kBlockStrips = kBlockTiles / kTiles;
constexpr std::int64_t kBlockOutputs = kBlockTiles * kLanes;
// The sums of the outputs that are worked on at a time stay in the second-level cache, and so do their scales.
constexpr std::int64_t kMostSums = 1 << 15;
constexpr std::int64_t kMostRangeOutputs = 1 << 13;

// Some lines of a block's bytes, of which all can be read even if the weight ends inside the block.
template <int kLines, int kBlockBytes>
class Lines {
 public:
  HWY_INLINE Lines(const std::byte* first, std::int64_t stride, std::int64_t bytes) : first_(first), stride_(stride) {
    if (HWY_UNLIKELY(bytes < kBlockBytes)) pad(bytes);
  }
  HWY_INLINE const std::byte* data() const { return first_; }
  HWY_INLINE Ints words(int line, int vector = 0) const {
    return load_bytes(kInts, first_ + line * stride_ + vector * sizeof(Ints));
  }

 private:
  HWY_INLINE void pad(std::int64_t bytes) {
    std::memset(padded_, 0, sizeof padded_);
    for (int line = 0; line < kLines; ++line) std::memcpy(padded_ + line * kBlockBytes, first_ + line * stride_, bytes);
    first_ = padded_;
    stride_ = kBlockBytes;
  }

  const std::byte* first_;
  std::int64_t stride_;
  std::byte padded_[kLines * kBlockBytes];
};

// A group's scales for a block, and what its zeros add to the values.
struct BlockFactors {
  Floats scales[kBlockTiles];
  Floats offsets[kBlockTiles];
};

// Each packing says which output a lane of a tile has, and reads a block's factors and a group of its codes.
template <int kBits>
struct Gptq {
  using Sums = Coding<kBits, kGroupValues, true>;
  static constexpr int kLines = kBits;  // Of a group.
  static constexpr int kBlockBytes = kBlockOutputs * 4;

  static constexpr std::int64_t output_of(int tile, int lane) { return tile * kLanes + lane; }

  static HWY_INLINE void read_factors(const TransposedLayout& layout, const std::byte* scales, Ints first_zeros,
                                      Ints more_zeros, BlockFactors& out) {
    with_format(layout.scale, [&]<typename Format>(Format) {
      for (int tile = 0; tile < kBlockTiles; tile += 2) {
        Format::widen(scales + tile * kLanes * Format::kBytes, out.scales[tile], out.scales[tile + 1]);
      }
    });
    const Ints missing = hn::Set(kInts, static_cast<std::int32_t>(missing_from_zeros(layout)));
    HWY_ALIGN std::uint8_t packed[kBlockOutputs];
    HWY_ALIGN std::uint8_t spread[kBlockOutputs];
    hn::Store(hn::BitCast(kBytes, hn::Add(first_zeros, missing)), kBytes, packed);
    hn::Store(hn::BitCast(kBytes, hn::Add(more_zeros, missing)), kBytes, packed + sizeof(Ints));
    for (int at = 0; kBits == 4 && at < kBlockOutputs / 2; at += kPieceBytes) {
      const hn::Full128<std::uint8_t> piece;
      const auto pairs = hn::Load(piece, packed + at);
      const auto evens = hn::And(pairs, hn::Set(piece, 15));
      hn::Store(hn::InterleaveLower(piece, evens, hn::ShiftRight<4>(pairs)), piece, spread + 2 * at);
      hn::Store(hn::InterleaveUpper(piece, evens, hn::ShiftRight<4>(pairs)), piece, spread + 2 * at + kPieceBytes);
    }
    for (int tile = 0; tile < kBlockTiles; ++tile) {
      const auto zeros =
          hn::LoadU(hn::Rebind<std::uint8_t, FloatTag>(), (kBits == 4 ? spread : packed) + tile * kLanes);
      out.offsets[tile] = hn::Neg(times(out.scales[tile], hn::PromoteTo(kInts, zeros)));
    }
  }

  // Calls `put(tile, word, codes)`, and `step()` once for each tile's worth.
  template <typename Put, typename Step>
  static HWY_INLINE void read_codes(const Lines<kLines, kBlockBytes>& lines, const Put& put, const Step& step) {
    for (int tile = 0; tile < kBlockTiles; ++tile) {
      step();
      HEADRACE_UNROLLED
      for (int word = 0; word < kGroupWords; ++word) {
        put(tile, word,
            kBits == 8 ? lines.words(word, tile) : byte_fields(lines.words(word / 2, tile), word % 2 * 4, 4));
      }
    }
  }
};

// A lane has the eight outputs of a word, and tile number t the one in its half-byte number t.
struct Awq {
  using Sums = Coding<4, kGroupValues, true>;
  static constexpr int kLines = kGroupValues;
  static constexpr int kBlockBytes = kBlockOutputs / 2;

  static constexpr std::int64_t output_of(int tile, int lane) { return lane * kBlockTiles + tile % 4 * 2 + tile / 4; }

  static HWY_INLINE void read_factors(const TransposedLayout& layout, const std::byte* scales, Ints zeros,
                                      Ints /*more_zeros*/, BlockFactors& out) {
    const std::byte* words[kLanes];
    const std::int64_t word_bytes = layout.scale == DType::kF32 ? 32 : 16;
    for (int lane = 0; lane < kLanes; ++lane) words[lane] = scales + lane * word_bytes;
    Floats in_order[kBlockTiles];
    load_scales(layout.scale, words, kBlockTiles, 1, in_order);
    HEADRACE_UNROLLED
    for (int tile = 0; tile < kBlockTiles; ++tile) {
      out.scales[tile] = in_order[output_of(tile, 0)];
      out.offsets[tile] = hn::Neg(times(out.scales[tile], field(zeros, 4 * tile, 4)));
    }
  }

  template <typename Put, typename Step>
  static HWY_INLINE void read_codes(const Lines<kLines, kBlockBytes>& lines, const Put& put, const Step& step) {
    for (int word = 0; word < kGroupWords; ++word) {
      step();
      Ints bytes[4] = {lines.words(4 * word), lines.words(4 * word + 1), lines.words(4 * word + 2),
                       lines.words(4 * word + 3)};
      // These transpose each lane's four by four bytes.
      exchange<16>(bytes[0], bytes[2]);
      exchange<16>(bytes[1], bytes[3]);
      exchange<8>(bytes[0], bytes[1]);
      exchange<8>(bytes[2], bytes[3]);
      HEADRACE_UNROLLED
      for (int tile = 0; tile < kBlockTiles; ++tile) put(tile, word, byte_fields(bytes[tile / 2], tile % 2 * 4, 4));
    }
  }

  // Exchanges the odd fields of `first` with the even ones of `second`.
  template <int kFieldBits>
  static HWY_INLINE void exchange(Ints& first, Ints& second) {
    const Ints evens = hn::Set(kInts, kFieldBits == 16 ? 0xFFFF : 0x00FF00FF);
    const Ints odds = hn::Or(hn::And(evens, shifted(first, kFieldBits)), hn::AndNot(evens, second));
    first = hn::Or(hn::And(evens, first), hn::AndNot(evens, shifted(second, -kFieldBits)));
    second = odds;
  }
};

// The product of a slab of x with a range of the weight's columns.
template <typename Packing>
class RangeProduct {
 public:
  using Sums = typename Packing::Sums;

  RangeProduct(const TransposedLayout& layout, const EncodedRows& weight, const Matrix& y, MultiplyStrip multiply)
      : layout_(layout),
        weight_(weight),
        planes_(layout, weight),
        y_(y),
        multiply_(multiply),
        blocks_(pieces(weight.columns, kBlockOutputs)),
        depth_(y.rows == 1           ? 1
               : y.rows <= kTileRows ? 2
                                     : kMostDepth),
        sums_(blocks_ * kBlockTiles * y.rows),
        factors_(depth_ * blocks_ * 2 * kBlockTiles) {}

  HWY_FLATTEN HWY_NOINLINE void add(const RoundedMatrix& x, std::int64_t slab) {
    std::memset(static_cast<void*>(sums_.data()), 0, blocks_ * kBlockTiles * y_.rows * sizeof(Floats));
    for_each_sum([](float& sum, const float& output) { sum = output; });
    for (std::int64_t row = 0; row < weight_.rows; row += depth_ * kGroupValues) {
      const RoundedGroup* const inputs = x.groups(slab, row / kStripValues * kStripValues);
      add_rows(inputs + row % kStripValues / kGroupValues, row, std::min(depth_, (weight_.rows - row) / kGroupValues));
    }
    for_each_sum([](const float& sum, float& output) { output = sum; });
  }

 private:
  // The most groups that are unpacked at a time, which for a block fill half of the first-level cache.
  static constexpr std::int64_t kMostDepth = 4;

  HWY_INLINE Floats (*sums_of(std::int64_t block, int strip) const)[kTiles] {
    return reinterpret_cast<Floats(*)[kTiles]>(sums_.data()) + (block * kBlockStrips + strip) * y_.rows;
  }

  HWY_INLINE std::int64_t outputs_of(std::int64_t block) const {
    return std::min(kBlockOutputs, weight_.columns - block * kBlockOutputs);
  }

  template <typename Visit>
  HWY_INLINE void for_each_sum(const Visit& visit) const {
    for (std::int64_t row = 0; row < y_.rows; ++row) {
      for (std::int64_t block = 0; block < blocks_; ++block) {
        float* const outputs = y_.data + row * y_.row_stride + block * kBlockOutputs;
        const std::int64_t count = outputs_of(block);
        for (int tile = 0; tile < kBlockTiles; ++tile) {
          auto* const sums = reinterpret_cast<float*>(&sums_of(block, tile / kTiles)[row][tile % kTiles]);
          if (count == kBlockOutputs) {
            for (int lane = 0; lane < kLanes; ++lane) visit(sums[lane], outputs[Packing::output_of(tile, lane)]);
            continue;
          }
          for (int lane = 0; lane < kLanes && Packing::output_of(tile, lane) < count; ++lane) {
            visit(sums[lane], outputs[Packing::output_of(tile, lane)]);
          }
        }
      }
    }
  }

  HWY_NOINLINE void read_factors(std::int64_t group, std::int64_t block, BlockFactors& out) const {
    const std::int64_t first = weight_.first_column + block * kBlockOutputs;
    const std::int64_t width = layout_.scale == DType::kF32 ? 4 : 2;
    const std::byte* const scales = planes_.scales(group) + first * width;
    const Lines<1, 4 * kBlockOutputs> wide(scales, 0, width == 4 ? 4 * outputs_of(block) : 4 * kBlockOutputs);
    const Lines<1, 2 * kBlockOutputs> narrow(scales, 0, 2 * outputs_of(block));
    const std::byte* const stored = planes_.zeros(group) + first * Sums::kBits / 8;
    const Lines<1, kBlockOutputs * Sums::kBits / 8> zeros(stored, 0, outputs_of(block) * Sums::kBits / 8);
    Packing::read_factors(layout_, width == 4 ? wide.data() : narrow.data(), zeros.words(0),
                          zeros.words(0, Sums::kBits / 8), out);
    for (std::int64_t at = 0; at < kBlockOutputs * width; at += kCacheLine) {
      prefetch<Cache::kSecondLevel>(scales, weight_.row_length * width + at);
    }
    prefetch<Cache::kSecondLevel>(stored, weight_.row_length * Sums::kBits / 8);
  }

  HWY_INLINE void add_rows(const RoundedGroup* inputs, std::int64_t row, std::int64_t depth) {
    BlockFactors* factors[kMostDepth];
    std::int64_t unread[kMostDepth];  // The group of scales, if it is new.
    const std::byte* lines[kMostDepth];
    const std::int64_t stride = planes_.line_bytes();
    const std::int64_t start = weight_.first_column * Packing::kBlockBytes / kBlockOutputs;
    for (std::int64_t at = 0; at < depth; ++at) {
      const std::int64_t group = planes_.group_of(row + at * kGroupValues);
      factors[at] = reinterpret_cast<BlockFactors*>(factors_.data()) + group % depth_ * blocks_;
      unread[at] = std::exchange(last_group_, group) == group ? -1 : group;
      lines[at] = planes_.line(row + at * kGroupValues) + start;
    }
    Lookahead ahead(lines[0], depth_ * Packing::kLines * stride, depth * Packing::kLines,
                    weight_.columns * Packing::kBlockBytes / kBlockOutputs, stride, depth * blocks_ * kBlockTiles);
    for (std::int64_t block = 0; block < blocks_; ++block) {
      for (std::int64_t at = 0; at < depth; ++at) {
        BlockFactors& own = factors[at][block];
        if (unread[at] >= 0) read_factors(unread[at], block, own);
        const auto group_of = [&](int tile) -> WeightGroup& { return strips_[tile / kTiles][at][tile % kTiles]; };
        Packing::read_codes(
            {lines[at] + block * Packing::kBlockBytes, stride,
             outputs_of(block) * Packing::kBlockBytes / kBlockOutputs},
            [&](int tile, int word, Ints codes) { group_of(tile).words[word] = codes; }, [&] { ahead.advance(); });
        HEADRACE_UNROLLED
        for (int tile = 0; tile < kBlockTiles; ++tile) {
          group_of(tile).scales[0] = own.scales[tile];
          group_of(tile).offsets[0] = own.offsets[tile];
        }
      }
      for (int strip = 0; strip < kBlockStrips; ++strip) {
        multiply_(inputs, y_.rows, strips_[strip], depth, sums_of(block, strip));
      }
    }
  }

  const TransposedLayout& layout_;
  const EncodedRows& weight_;
  TransposedPlanes planes_;
  const Matrix& y_;
  MultiplyStrip multiply_;
  std::int64_t blocks_;
  std::int64_t depth_;
  std::int64_t last_group_ = -1;
  Vectors sums_;
  Vectors factors_;
  Strip strips_[kBlockStrips];
};

template <typename Packing, template <typename> class Dot>
void multiply_as(const RoundedMatrix& x, const TransposedLayout& layout, const EncodedRows& weight, const Matrix& y) {
  using Sums = typename Packing::Sums;
  const std::int64_t slab_rows = slab_rows_of(x);
  const std::int64_t range = std::min(kMostRangeOutputs, pieces(kMostSums / slab_rows, kBlockOutputs) * kBlockOutputs);
  for (std::int64_t slab = 0; slab < x.rows(); slab += slab_rows) {
    for (std::int64_t first = 0; first < weight.columns; first += range) {
      const EncodedRows columns = weight.with_columns(first, std::min(range, weight.columns - first));
      const Matrix outputs{y.data + slab * y.row_stride + first, std::min(slab_rows, x.rows() - slab), columns.columns,
                           y.row_stride};
      RangeProduct<Packing>(layout, columns, outputs, multiply_strip<Sums, Dot<Sums>>).add(x, slab);
    }
  }
}

template <template <typename> class Dot>
void multiply(const RoundedMatrix& x, const TransposedLayout& layout, const EncodedRows& weight, const Matrix& y) {
  if (layout.packing == Packing::kAwq) return multiply_as<Awq, Dot>(x, layout, weight, y);
  (layout.bits == 4 ? multiply_as<Gptq<4>, Dot> : multiply_as<Gptq<8>, Dot>)(x, layout, weight, y);
}

}  // namespace

void add_transposed_products(const RoundedMatrix& x, const TransposedLayout& layout, const EncodedRows& weight,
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

void add_transposed_products(const RoundedMatrix& /*x*/, const TransposedLayout& /*layout*/,
                             const EncodedRows& /*weight*/, const Matrix& /*y*/) {
  throw std::logic_error("This processor has no integer kernels.");
}

}  // namespace headrace::simd::HWY_NAMESPACE
#endif

#if HWY_ONCE
namespace headrace::simd {

HWY_EXPORT(add_transposed_products);

void add_transposed_products(const RoundedMatrix& x, const TransposedLayout& layout, const EncodedRows& weight,
                             const Matrix& y) {
  HWY_DYNAMIC_DISPATCH(add_transposed_products)(x, layout, weight, y);
}

}  // namespace headrace::simd
#endif

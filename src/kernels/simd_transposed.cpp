// y += x @ weight, for rounded activations and a weight of GPTQ or AWQ.
//
// Neighbouring outputs lie side by side in these, so a vector of words is a tile as it is. The weight's first row
// begins a band (see kBandRows).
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
#include "kernels/unpack_transposed-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {
namespace {

constexpr int kBlockStrips = kBlockTiles / kTiles;
// The sums of the outputs that are worked on at a time stay in the second-level cache, and so do their scales.
constexpr std::int64_t kMostSums = 1 << 15;
constexpr std::int64_t kMostRangeOutputs = 1 << 13;

// Lets a whole block be read where the weight ends inside it.
template <int kLines, int kBlockBytes>
class Padding {
 public:
  HWY_INLINE Window around(Window lines, std::int64_t outputs) {
    if (HWY_LIKELY(outputs == kBlockOutputs)) return lines;
    copy(lines, outputs * kBlockBytes / kBlockOutputs);
    return {bytes_, kBlockBytes};
  }

 private:
  HWY_NOINLINE void copy(Window lines, std::int64_t bytes) {
    std::memset(bytes_, 0, sizeof bytes_);
    for (int line = 0; line < kLines; ++line)
      std::memcpy(bytes_ + line * kBlockBytes, lines.first + line * lines.stride, bytes);
  }

  std::byte bytes_[kLines * kBlockBytes];
};

// Prefetches the same columns of later lines, in the order in which they lie, kBytes at a time.
template <int kBytes>
class LinesAhead {
 public:
  LinesAhead(const std::byte* base, std::int64_t offset, std::int64_t run_bytes, std::int64_t stride)
      : base_(base),
        offset_(offset),
        end_(run_bytes < stride ? offset + run_bytes : kWholeDimension),
        run_bytes_(run_bytes),
        stride_(stride) {}

  HWY_INLINE void advance() {
    prefetch_share<kBytes>(base_, offset_);
    if (HWY_LIKELY(offset_ < end_)) return;
    end_ += stride_;
    offset_ = end_ - run_bytes_;
  }

 private:
  const std::byte* base_;
  std::int64_t offset_;
  std::int64_t end_;
  std::int64_t run_bytes_;
  std::int64_t stride_;
};
template <typename Packing>
using WordsAhead = LinesAhead<Packing::kLines * Packing::kBlockBytes / kGroupWords>;

// As a WeightGroup.
template <typename Codes>
struct Tile {
  Codes words;
  const Floats* scales;
  const Floats* offsets;
};

// A group of a block's tiles, whose codes are unpacked as they are asked for. Each word prefetches its share.
template <typename Packing>
struct PackedTiles {
  struct Codes {
    HWY_INLINE Ints operator[](int word) const {
      if (tile == 0) all.ahead.advance();
      return Packing::codes(all.lines, tile, word);
    }

    const PackedTiles& all;
    int tile;
  };

  HWY_INLINE Tile<Codes> operator[](int tile) const {
    return {{*this, tile}, factors.scales + tile, factors.offsets + tile};
  }

  Window lines;
  const BlockFactors& factors;
  WordsAhead<Packing>& ahead;
};

// Lines lie a power of two apart, so more than these evict each other from the first-level cache.
constexpr int kMostLinesAtOnce = 8;

// Stands for a Dot whose total is known already, and is passed as each word.
template <typename Dot>
struct KnownDot {
  static constexpr int kSubtracted = Dot::kSubtracted;

  HWY_INLINE KnownDot() {}
  HWY_INLINE void add(int /*word*/, Ints total, Ints /*x*/) { known = total; }
  HWY_INLINE Ints total() const { return known; }

  Ints known;
};

// Multiplies one group of x with several blocks, going along a few of their lines at a time.
template <typename Packing, typename Dot>
class Sweep {
 public:
  HWY_INLINE Sweep() {}

  // Returns whether it can take no more.
  HWY_INLINE bool take(const PackedTiles<Packing>& tiles) {
    lines_[count_] = tiles.lines;
    factors_[count_] = &tiles.factors;
    return ++count_ == kMostBlocks;
  }

  // Calls `visit(before, tiles)` with the totals of the block that was taken so many before the last.
  template <typename Visit>
  HWY_INLINE void run(const RoundedGroup& x, WordsAhead<Packing>& ahead, const Visit& visit) {
    const int count = std::exchange(count_, 0);
    HEADRACE_UNROLLED
    for (int first = 0; first < kGroupWords; first += kWords) {
      for (int block = 0; block < count; ++block) {
        const Window lines = lines_[block];
        Dot dots[kBlockTiles];
        if (first > 0) {
          HEADRACE_UNROLLED
          for (int tile = 0; tile < kBlockTiles; ++tile) dots[tile].resume(partials_[block][tile]);
        }
        HEADRACE_UNROLLED
        for (int word = first; word < first + kWords; ++word) {
          ahead.advance();
          const Ints four = hn::Set(kInts, value_at<std::int32_t>(reinterpret_cast<const std::byte*>(x.codes), word));
          HEADRACE_UNROLLED
          for (int tile = 0; tile < kBlockTiles; ++tile) dots[tile].add(word, Packing::codes(lines, tile, word), four);
        }
        if (first + kWords == kGroupWords) {
          visit(count - 1 - block, Totals{dots, *factors_[block]});
          continue;
        }
        HEADRACE_UNROLLED
        for (int tile = 0; tile < kBlockTiles; ++tile) partials_[block][tile] = dots[tile].partial();
      }
    }
  }

 private:
  static constexpr int kMostBlocks = 16;
  static constexpr int kWords = kMostLinesAtOnce / 4;

  struct Totals {
    struct Total {
      HWY_INLINE Ints operator[](int /*word*/) const { return dot.total(); }
      const Dot& dot;
    };
    HWY_INLINE Tile<Total> operator[](int tile) const {
      return {{dots[tile]}, factors.scales + tile, factors.offsets + tile};
    }

    const Dot* dots;
    const BlockFactors& factors;
  };

  // Not whole Dots: GCC copies those in 16-byte pieces, which stalls the loads that follow.
  Ints partials_[kMostBlocks][kBlockTiles];
  Window lines_[kMostBlocks];
  const BlockFactors* factors_[kMostBlocks];
  int count_ = 0;
};

// The product of a slab of x with a range of the weight's columns.
template <typename Packing, typename Dot>
class RangeProduct {
 public:
  using Sums = typename Packing::Sums;

  RangeProduct(const TransposedLayout& layout, const EncodedRows& weight, const Matrix& y)
      : layout_(layout),
        weight_(weight),
        planes_(layout, weight),
        y_(y),
        blocks_(pieces(weight.columns, kBlockOutputs)),
        depth_(y.rows == 1 ? 1 : kMostDepth),
        sums_(blocks_ * kBlockTiles * y.rows),
        factors_(depth_ * blocks_ * 2 * kBlockTiles) {}

  // One row of x meets each group as it is unpacked, and each band's sums go to y.
  HWY_FLATTEN HWY_NOINLINE void add_one_row(const RoundedMatrix& x, std::int64_t slab) {
    Sweep<Packing, Dot> sweep;
    for (std::int64_t row = 0; row < weight_.rows; row += kGroupValues) {
      if (row % kBandRows == 0) clear_sums();
      const RoundedGroup* const inputs = groups_of(x, slab, row);
      for_each_group(row, 1, [&](std::int64_t block, std::int64_t /*at*/, const PackedTiles<Packing>& tiles) {
        if constexpr (Packing::kLines <= kMostLinesAtOnce) {
          add_to_block<Dot>(block, inputs, tiles);
        } else if (sweep.take(tiles) || block == blocks_ - 1) {
          sweep.run(*inputs, tiles.ahead, [&](std::int64_t before, const auto& summed) {
            add_to_block<KnownDot<Dot>>(block - before, inputs, summed);
          });
        }
      });
      if (const std::int64_t end = row + kGroupValues; end % kBandRows == 0 || end == weight_.rows) {
        for_each_sum([](const float& sum, float& output) { output += sum; });
      }
    }
  }

  HWY_FLATTEN HWY_NOINLINE void add_in_strips(const RoundedMatrix& x, std::int64_t slab) {
    Strip strips[kBlockStrips];
    clear_sums();
    for_each_sum([](float& sum, const float& output) { sum = output; });
    for (std::int64_t row = 0; row < weight_.rows; row += kBandRows) {
      const std::int64_t depth = std::min(kMostDepth, (weight_.rows - row) / kGroupValues);
      for_each_group(row, depth, [&](std::int64_t block, std::int64_t at, const PackedTiles<Packing>& tiles) {
        const auto kept = [&](int tile) -> WeightGroup& { return strips[tile / kTiles][at][tile % kTiles]; };
        for (int word = 0; word < kGroupWords; word += 2) {
          Ints words[2 * kBlockTiles];
          HEADRACE_UNROLLED
          for (int i = 0; i < 2 * kBlockTiles; ++i) words[i] = tiles[i % kBlockTiles].words[word + i / kBlockTiles];
          HEADRACE_UNROLLED
          for (int i = 0; i < 2 * kBlockTiles; ++i) kept(i % kBlockTiles).words[word + i / kBlockTiles] = words[i];
        }
        for (int tile = 0; tile < kBlockTiles; ++tile) {
          kept(tile).scales[0] = tiles.factors.scales[tile];
          kept(tile).offsets[0] = tiles.factors.offsets[tile];
        }
        for (int strip = 0; at == depth - 1 && strip < kBlockStrips; ++strip) {
          multiply_strip<Sums, Dot, true>(groups_of(x, slab, row), y_.rows, strips[strip], depth,
                                          sums_of(block, strip));
        }
      });
    }
    for_each_sum([](const float& sum, float& output) { output = sum; });
  }

 private:
  // The most groups that are unpacked at a time, which for a block fill half of the first-level cache.
  static constexpr std::int64_t kMostDepth = kBandRows / kGroupValues;

  HWY_INLINE Floats (*sums_of(std::int64_t block, int strip) const)[kTiles] {
    return reinterpret_cast<Floats(*)[kTiles]>(sums_.data()) + (block * kBlockStrips + strip) * y_.rows;
  }

  template <typename AnyDot, typename Tiles>
  HWY_INLINE void add_to_block(std::int64_t block, const RoundedGroup* inputs, const Tiles& tiles) const {
    Floats* const kept = sums_.data() + block * kBlockTiles;
    Floats sums[1][kBlockTiles];
    HEADRACE_UNROLLED
    for (int tile = 0; tile < kBlockTiles; ++tile) sums[0][tile] = kept[tile];
    add_group<Sums, AnyDot>(inputs, tiles, sums);
    HEADRACE_UNROLLED
    for (int tile = 0; tile < kBlockTiles; ++tile) kept[tile] = sums[0][tile];
  }

  HWY_INLINE void clear_sums() const { std::fill_n(sums_.data(), blocks_ * kBlockTiles * y_.rows, hn::Zero(kFloats)); }

  static HWY_INLINE const RoundedGroup* groups_of(const RoundedMatrix& x, std::int64_t slab, std::int64_t column) {
    return x.groups(slab, column / kStripValues * kStripValues) + column % kStripValues / kGroupValues;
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
        HWY_ALIGN float sums[kBlockOutputs];
        HWY_ALIGN float in_order[kBlockOutputs];
        const auto tile_of = [&](int tile) -> Floats& { return sums_of(block, tile / kTiles)[row][tile % kTiles]; };
        for (int tile = 0; tile < kBlockTiles; ++tile) hn::Store(tile_of(tile), kFloats, sums + tile * kLanes);
        Packing::to_outputs(sums, in_order);
        for (std::int64_t at = 0; at < count; ++at) visit(in_order[at], outputs[at]);
        if constexpr (std::is_invocable_v<Visit, const float&, float&>) continue;
        Packing::to_lanes(in_order, sums);
        for (int tile = 0; tile < kBlockTiles; ++tile) tile_of(tile) = hn::Load(kFloats, sums + tile * kLanes);
      }
    }
  }

  HWY_NOINLINE void read_factors(std::int64_t group, std::int64_t block, BlockFactors& out) const {
    const std::int64_t first = weight_.first_column + block * kBlockOutputs;
    const std::int64_t width = layout_.scale == DType::kF32 ? 4 : 2;
    const std::byte* const scales = planes_.scales(group) + first * width;
    const std::byte* const stored = planes_.zeros(group) + first * Sums::kBits / 8;
    Padding<1, 4 * kBlockOutputs> wide;
    Padding<1, 2 * kBlockOutputs> narrow;
    Padding<1, kBlockOutputs * Sums::kBits / 8> for_zeros;
    const std::int64_t outputs = outputs_of(block);
    const Window whole = width == 4 ? wide.around({scales, 0}, outputs) : narrow.around({scales, 0}, outputs);
    const Window zeros = for_zeros.around({stored, 0}, outputs);
    Packing::read_factors(layout_, whole.first, zeros.words(0), zeros.words(0, Sums::kBits / 8), out);
    for (std::int64_t at = 0; at < kBlockOutputs * width; at += kCacheLine) {
      prefetch<Cache::kSecondLevel>(scales, weight_.row_length * width + at);
    }
    prefetch<Cache::kSecondLevel>(stored, weight_.row_length * Sums::kBits / 8);
  }

  // Calls `visit(block, at, tiles)` for each block's `depth` groups from `row` on, and prefetches as many after them.
  template <typename Visit>
  HWY_INLINE void for_each_group(std::int64_t row, std::int64_t depth, const Visit& visit) {
    Padding<Packing::kLines, Packing::kBlockBytes> padding;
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
    WordsAhead<Packing> ahead(lines[0], depth_ * Packing::kLines * stride,
                              weight_.columns * Packing::kBlockBytes / kBlockOutputs, stride);
    for (std::int64_t block = 0; block < blocks_; ++block) {
      for (std::int64_t at = 0; at < depth; ++at) {
        BlockFactors& own = factors[at][block];
        if (unread[at] >= 0) read_factors(unread[at], block, own);
        const Window window = padding.around({lines[at] + block * Packing::kBlockBytes, stride}, outputs_of(block));
        visit(block, at, PackedTiles<Packing>{window, own, ahead});
      }
    }
  }

  const TransposedLayout& layout_;
  const EncodedRows& weight_;
  TransposedPlanes planes_;
  const Matrix& y_;
  std::int64_t blocks_;
  std::int64_t depth_;
  std::int64_t last_group_ = -1;
  Vectors sums_;
  Vectors factors_;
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
      RangeProduct<Packing, Dot<Sums>> product(layout, columns, outputs);
      outputs.rows == 1 ? product.add_one_row(x, slab) : product.add_in_strips(x, slab);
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

// How GPTQ's and AWQ's words become tiles, with one output in each lane. Included once for each SIMD target that has
// 128-bit vectors.
#if defined(HEADRACE_KERNELS_UNPACK_TRANSPOSED_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_UNPACK_TRANSPOSED_INL_H
#undef HEADRACE_KERNELS_UNPACK_TRANSPOSED_INL_H
#else
#define HEADRACE_KERNELS_UNPACK_TRANSPOSED_INL_H
#endif

#include "kernels/codes.h"
#include "kernels/dots-inl.h"
#include "kernels/rounded_matrix.h"
#include "kernels/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {

// A block is the outputs whose 4-bit zeros fill a vector.
inline constexpr int kBlockTiles = 8;
inline constexpr std::int64_t kBlockOutputs = kBlockTiles * kLanes;

// A block's part of some lines.
struct Window {
  HWY_INLINE Ints words(int line, int vector = 0) const {
    return load_bytes(kInts, first + line * stride + vector * sizeof(Ints));
  }

  const std::byte* first;
  std::int64_t stride;
};

// A group's scales for a block, and what its zeros add to the values.
struct BlockFactors {
  Floats scales[kBlockTiles];
  Floats offsets[kBlockTiles];
};

// Each packing moves a block's sums between the order of its tiles' lanes and that of the outputs, and reads a block's
// factors and a group of its codes.
template <int kBits>
struct Gptq {
  using Sums = Coding<kBits, kGroupValues, true>;
  static constexpr int kLines = kBits;  // Of a group.
  static constexpr int kBlockBytes = kBlockOutputs * 4;

  static HWY_INLINE void to_outputs(const float* lanes, float* outputs) { std::copy_n(lanes, kBlockOutputs, outputs); }
  static HWY_INLINE void to_lanes(const float* outputs, float* lanes) { std::copy_n(outputs, kBlockOutputs, lanes); }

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

  static HWY_INLINE Ints codes(const Window& lines, int tile, int word) {
    return kBits == 8 ? lines.words(word, tile) : byte_fields(lines.words(word / 2, tile), word % 2 * 4, 4);
  }
};

// Interleaving four lines gives each lane four codes of one output. A pair of tiles then has one word of every 128
// bits, with a byte of it in each lane, and the second tile has the high half-bytes.
struct Awq {
  using Sums = Coding<4, kGroupValues, true>;
  static constexpr int kLines = kGroupValues;
  static constexpr int kBlockBytes = kBlockOutputs / 2;

  static constexpr int output_in_word(int half_byte) { return half_byte % 4 * 2 + half_byte / 4; }
  // Where a word's lanes begin in the first tile of its pair. They have its outputs 0, 4, 1 and 5.
  static constexpr std::int64_t lanes_of(int word) { return word % 4 * 2 * kLanes + word / 4 * 4; }

  static HWY_INLINE void to_outputs(const float* lanes, float* outputs) {
    const hn::Full128<float> four;
    HEADRACE_UNROLLED
    for (int word = 0; word < kLanes; ++word) {
      const auto low = hn::Load(four, lanes + lanes_of(word)), high = hn::Load(four, lanes + lanes_of(word) + kLanes);
      hn::Store(hn::ConcatEven(four, high, low), four, outputs + 8 * word);
      hn::Store(hn::ConcatOdd(four, high, low), four, outputs + 8 * word + 4);
    }
  }

  static HWY_INLINE void to_lanes(const float* outputs, float* lanes) {
    const hn::Full128<float> four;
    for (int word = 0; word < kLanes; ++word) {
      const auto first = hn::Load(four, outputs + 8 * word), second = hn::Load(four, outputs + 8 * word + 4);
      hn::Store(hn::InterleaveLower(four, first, second), four, lanes + lanes_of(word));
      hn::Store(hn::InterleaveUpper(four, first, second), four, lanes + lanes_of(word) + kLanes);
    }
  }

  static HWY_INLINE void read_factors(const TransposedLayout& layout, const std::byte* scales, Ints zeros,
                                      Ints /*more_zeros*/, BlockFactors& out) {
    const std::byte* words[kLanes];
    const std::int64_t word_bytes = layout.scale == DType::kF32 ? 32 : 16;
    for (int lane = 0; lane < kLanes; ++lane) words[lane] = scales + lane * word_bytes;
    Floats by_words[kBlockTiles];
    load_scales(layout.scale, words, kBlockTiles, 1, by_words);
    HEADRACE_UNROLLED
    for (int half = 0; half < 2; ++half) {
      Words<4> own, bytes;
      HEADRACE_UNROLLED
      for (int byte = 0; byte < 4; ++byte) {
        own.at[byte] = hn::BitCast(kInts, by_words[output_in_word(2 * byte + half)]);
        bytes.at[byte] = field(zeros, 8 * byte + 4 * half, 4);
      }
      TileBlock::transpose(own.at);
      TileBlock::transpose(bytes.at);
      HEADRACE_UNROLLED
      for (int pair = 0; pair < 4; ++pair) {
        out.scales[2 * pair + half] = hn::BitCast(kFloats, own[pair]);
        out.offsets[2 * pair + half] = hn::Neg(times(hn::BitCast(kFloats, own[pair]), bytes[pair]));
      }
    }
  }

  // The compiler shares the work among the tiles of a word.
  static HWY_INLINE Ints codes(const Window& lines, int tile, int word) {
    const auto two_lines = [&](int first) {
      return interleaved(kBytes, lines.words(4 * word + first), lines.words(4 * word + first + 1), tile / 4 == 1);
    };
    return byte_fields(interleaved(kShorts, two_lines(0), two_lines(2), tile / 2 % 2 == 1), tile % 2 * 4, 4);
  }

  template <typename Tag>
  static HWY_INLINE Ints interleaved(Tag tag, Ints first, Ints second, bool is_upper) {
    const auto left = hn::BitCast(tag, first), right = hn::BitCast(tag, second);
    return hn::BitCast(kInts, is_upper ? hn::InterleaveUpper(tag, left, right) : hn::InterleaveLower(tag, left, right));
  }
};

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

// How the blocks of a tile of weight rows become groups of unsigned codes, with one row in each 32-bit lane. No sum
// then crosses lanes, and one instruction finds the scales of all the rows. Included once for each SIMD target that has
// 128-bit vectors.
#if defined(HEADRACE_KERNELS_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_UNPACK_INL_H
#undef HEADRACE_KERNELS_UNPACK_INL_H
#else
#define HEADRACE_KERNELS_UNPACK_INL_H
#endif

#include "kernels/block_tables.h"
#include "kernels/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {

inline constexpr hn::RebindToUnsigned<FloatTag> kUnsigned;
inline constexpr hn::Repartition<std::uint8_t, FloatTag> kBytes;
inline constexpr int kGroupWords = 8;

// All that a product needs to know of a type. A run is the values that share a scale. A value is
// `scale * code + offset` if the type has offsets, and `scale * (code - kZero)` if not.
template <int kCodeBits, int kRunValues, bool kOffsets>
struct Coding {
  static constexpr int kBits = kCodeBits;
  static constexpr int kRuns = 32 / kRunValues;  // In a group.
  static constexpr int kRunWords = kRunValues / 4;
  static constexpr bool kHasOffsets = kOffsets;
  static constexpr int kZero = kOffsets ? 0 : 1 << (kBits - 1);
};

// 32 consecutive values of each row. A word is the codes of four.
struct WeightGroup {
  // GCC does not compile an implicit constructor for the SIMD target, and NEON's vectors need that.
  HWY_INLINE WeightGroup() {}

  Ints words[kGroupWords];
  Floats scales[2];
  Floats offsets[2];
};

// 16 or 32 consecutive bytes of each row.
template <int kCount>
struct Words {
  HWY_INLINE Words() {}
  HWY_INLINE const Ints& operator[](int index) const { return at[index]; }
  Ints at[kCount];
};

// One block of each of kLanes rows.
struct TileBlock {
  const std::byte* const* rows;
  std::int64_t offset;

  // The bytes from `first` on.
  template <int kCount = 4>
  HWY_INLINE Words<kCount> load(int first) const {
    Words<kCount> words;
    HEADRACE_UNROLLED
    for (int word = 0; word < kCount; word += 4) {
      HEADRACE_UNROLLED
      for (int row = 0; row < 4; ++row) words.at[word + row] = every_fourth_row(row, first + 4 * word);
      transpose(words.at + word);
    }
    return words;
  }

  // The first bytes, 16 to a piece. It is done with each row before it goes on to others.
  template <int kCount>
  HWY_INLINE void load_pieces(Words<4> (&pieces)[kCount]) const {
    HEADRACE_UNROLLED
    for (int at = 0; at < 4 * kCount; ++at)
      pieces[at % kCount].at[at / kCount] = every_fourth_row(at / kCount, at % kCount * 16);
    HEADRACE_UNROLLED
    for (Words<4>& piece : pieces) transpose(piece.at);
  }

  // Four vectors, as a matrix of words in each 128 bits.
  static HWY_INLINE void transpose(Ints* four) {
    const hn::Repartition<std::int64_t, IntTag> pairs;
    const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(kInts, four[0], four[1]));
    const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(kInts, four[2], four[3]));
    const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(kInts, four[0], four[1]));
    const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(kInts, four[2], four[3]));
    four[0] = hn::BitCast(kInts, hn::InterleaveLower(pairs, low01, low23));
    four[1] = hn::BitCast(kInts, hn::InterleaveUpper(pairs, low01, low23));
    four[2] = hn::BitCast(kInts, hn::InterleaveLower(pairs, high01, high23));
    four[3] = hn::BitCast(kInts, hn::InterleaveUpper(pairs, high01, high23));
  }

  HWY_INLINE Ints every_fourth_row(int row, int first) const {
    const auto piece = [&](int index) {
      return load_bytes(hn::Full128<std::uint8_t>(), rows[row + 4 * index] + offset + first);
    };
#if HWY_TARGET == HWY_AVX3
    // An insertion straight from memory needs no shuffle unit, as Highway's Combine would.
    __m512i all = _mm512_inserti32x4(_mm512_castsi128_si512(piece(0).raw), piece(1).raw, 1);
    all = _mm512_inserti32x4(all, piece(2).raw, 2);
    return Ints{_mm512_inserti32x4(all, piece(3).raw, 3)};
#elif HWY_TARGET == HWY_AVX2
    return Ints{_mm256_inserti128_si256(_mm256_castsi128_si256(piece(0).raw), piece(1).raw, 1)};
#else
    return hn::BitCast(kInts, piece(0));
#endif
  }
};

// To the right, or to the left if `bits` is negative.
HWY_INLINE Ints shifted(Ints words, int bits) {
  if (bits == 0) return words;
  if (bits < 0) return hn::ShiftLeftSame(words, -bits);
  return hn::BitCast(kInts, hn::ShiftRightSame(hn::BitCast(kUnsigned, words), bits));
}

// Of each byte, `count` bits from bit `first` on, moved so that they begin at bit `to`.
HWY_INLINE Ints byte_fields(Ints words, int first, int count, int to = 0) {
  return hn::And(shifted(words, first - to), hn::Set(kInts, (((1 << count) - 1) << to) * 0x01010101));
}

// The same of each lane.
HWY_INLINE Ints field(Ints words, int first, int count, int to = 0) {
  return hn::And(shifted(words, first - to), hn::Set(kInts, ((1 << count) - 1) << to));
}

HWY_INLINE Floats times(Floats factor, Ints integers) { return hn::Mul(factor, hn::ConvertTo(kFloats, integers)); }

// The float16 that begins at bit `first` of each lane.
HWY_INLINE Floats float16_at(Ints words, int first) {
#if HEADRACE_NATIVE_FLOAT16
  const auto codes =
      hn::TruncateTo(hn::Rebind<std::uint16_t, FloatTag>(), hn::BitCast(kUnsigned, shifted(words, first)));
  return hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<hwy::float16_t, FloatTag>(), codes));
#else
  return Float16::from_codes(field(words, first, 16));
#endif
}

// The table's entries, plus `zero`.
HWY_INLINE Ints looked_up(const CodeTable& table, int zero, Ints indices) {
  const auto entries = hn::LoadDup128(kBytes, reinterpret_cast<const std::uint8_t*>(table.data()));
  return hn::BitCast(kInts,
                     hn::TableLookupBytes(hn::Add(entries, hn::Set(kBytes, zero)), hn::BitCast(kBytes, indices)));
}

// Word `word` of a group that is stored as 16 bytes, whose low nibbles come first.
HWY_INLINE Ints nibbles(const Words<4>& codes, int word) { return byte_fields(codes[word % 4], 4 * (word / 4), 4); }

// Each type has a Coding, and unpack(block, visit), which calls `visit(index, group)` for its groups in order.
template <BlockType kType>
struct Unpacker;

// The types with 32 values in a block.
template <BlockType kType, int kBits, bool kOffsets = false>
struct SmallUnpacker {
  using Codes = Coding<kBits, 32, kOffsets>;

  template <typename Visit>
  static HWY_INLINE void unpack(const TileBlock& block, const Visit& visit) {
    using enum BlockType;
    const Words<4> head = block.load(0);
    const Words<4> codes = block.load(layout_of(kType).bytes - 16);
    WeightGroup group;
    group.scales[0] = kType == kMxfp4 ? power_of_two(head[0]) : float16_at(head[0], 0);
    if constexpr (kOffsets) group.offsets[0] = float16_at(head[0], 16);
    HEADRACE_UNROLLED
    for (int word = 0; word < kGroupWords; ++word) {
      Ints& out = group.words[word];
      out = nibbles(codes, word);
      if constexpr (kType == kQ50) out = hn::Or(out, fifth_bits(head, 16 + 4 * word));
      if constexpr (kType == kQ51) out = hn::Or(out, fifth_bits(head, 32 + 4 * word));
      if constexpr (kType == kIq4Nl) out = looked_up(kNonLinearValues, Codes::kZero, out);
      if constexpr (kType == kMxfp4) out = looked_up(kDoubledE2M1Values, Codes::kZero, out);
    }
    visit(0, group);
  }

  // 2^(e - 128) for the first byte e. The two subnormal scales become zero, since some processors are slow with them.
  static HWY_INLINE Floats power_of_two(Ints head) {
    const Ints one = hn::Set(kInts, 1 << 23);
    return hn::BitCast(kFloats, hn::Sub(hn::Max(field(head, 0, 8, 23), one), one));
  }

  // The block's four bits from bit `first` on, each as the fifth bit of a byte.
  static HWY_INLINE Ints fifth_bits(const Words<4>& head, int first) {
    const Ints spread = hn::Mul(field(head[first / 32], first % 32, 4), hn::Set(kInts, 0x02040810));
    return hn::And(spread, hn::Set(kInts, 0x10101010));
  }
};

template <>
struct Unpacker<BlockType::kQ40> : SmallUnpacker<BlockType::kQ40, 4> {};
template <>
struct Unpacker<BlockType::kQ41> : SmallUnpacker<BlockType::kQ41, 4, true> {};
template <>
struct Unpacker<BlockType::kQ50> : SmallUnpacker<BlockType::kQ50, 5> {};
template <>
struct Unpacker<BlockType::kQ51> : SmallUnpacker<BlockType::kQ51, 5, true> {};
template <>
struct Unpacker<BlockType::kIq4Nl> : SmallUnpacker<BlockType::kIq4Nl, 8> {};
template <>
struct Unpacker<BlockType::kMxfp4> : SmallUnpacker<BlockType::kMxfp4, 5> {};

template <>
struct Unpacker<BlockType::kQ80> {
  using Codes = Coding<8, 32, false>;

  template <typename Visit>
  static HWY_INLINE void unpack(const TileBlock& block, const Visit& visit) {
    WeightGroup group;
    group.scales[0] = float16_at(block.load(0)[0], 0);
    const Words<8> codes = block.load<8>(2);
    const Ints signs = hn::BitCast(kInts, hn::Set(kBytes, 0x80));
    HEADRACE_UNROLLED
    for (int word = 0; word < kGroupWords; ++word) group.words[word] = hn::Xor(codes[word], signs);
    visit(0, group);
  }
};

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

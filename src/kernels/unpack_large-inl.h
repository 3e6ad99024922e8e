// The unpackers of the types with 256 values in a block. Included once for each SIMD target that has 128-bit vectors.
#if defined(HEADRACE_KERNELS_UNPACK_LARGE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef HEADRACE_KERNELS_UNPACK_LARGE_INL_H
#undef HEADRACE_KERNELS_UNPACK_LARGE_INL_H
#else
#define HEADRACE_KERNELS_UNPACK_LARGE_INL_H
#endif

#include "kernels/unpack-inl.h"

HWY_BEFORE_NAMESPACE();
namespace headrace::simd::HWY_NAMESPACE {

inline constexpr int kBlockGroups = 8;

// Some bits of byte number `byte`, as `field` gives them.
HWY_INLINE Ints field_of_byte(const Words<4>& words, int byte, int first, int count, int to = 0) {
  return field(words[byte / 4], 8 * (byte % 4) + first, count, to);
}

template <>
struct Unpacker<BlockType::kQ2K> {
  using Codes = Coding<2, 16, true>;

  template <typename Visit>
  static HWY_INLINE void unpack(const TileBlock& block, const Visit& visit) {
    const Words<4> scales = block.load(0);
    const Ints factors = block.load(68)[3];
    const Floats scale = float16_at(factors, 0);
    const Floats offset = hn::Neg(float16_at(factors, 16));
    Words<8> codes;
    HEADRACE_UNROLLED
    for (int index = 0; index < kBlockGroups; ++index) {
      if (index % 4 == 0) codes = block.load<8>(16 + 8 * index);
      WeightGroup group;
      HEADRACE_UNROLLED
      for (int run = 0; run < 2; ++run) {
        group.scales[run] = times(scale, field_of_byte(scales, 2 * index + run, 0, 4));
        group.offsets[run] = times(offset, field_of_byte(scales, 2 * index + run, 4, 4));
      }
      HEADRACE_UNROLLED
      for (int word = 0; word < kGroupWords; ++word) group.words[word] = byte_fields(codes[word], 2 * (index % 4), 2);
      visit(index, group);
    }
  }
};

template <>
struct Unpacker<BlockType::kQ3K> {
  using Codes = Coding<3, 16, false>;

  template <typename Visit>
  static HWY_INLINE void unpack(const TileBlock& block, const Visit& visit) {
    const Words<4> tail = block.load(94);  // The scales begin at its third byte.
    const Floats scale = float16_at(tail[3], 16);
    const Words<8> high = block.load<8>(0);
    Words<8> low;
    HEADRACE_UNROLLED
    for (int index = 0; index < kBlockGroups; ++index) {
      if (index % 4 == 0) low = block.load<8>(32 + 8 * index);
      WeightGroup group;
      HEADRACE_UNROLLED
      for (int run = 2 * index; run < 2 * index + 2; ++run) {
        const Ints code = hn::Or(field_of_byte(tail, 2 + run % 8, 4 * (run / 8), 4),
                                 field_of_byte(tail, 10 + run % 4, 2 * (run / 4), 2, 4));
        group.scales[run % 2] = times(scale, hn::Sub(code, hn::Set(kInts, 32)));
      }
      HEADRACE_UNROLLED
      for (int word = 0; word < kGroupWords; ++word) {
        group.words[word] = hn::Or(byte_fields(low[word], 2 * (index % 4), 2), byte_fields(high[word], index, 1, 2));
      }
      visit(index, group);
    }
  }
};

// Q4_K and Q5_K.
template <int kBits>
struct UnpackerWithMinimums {
  using Codes = Coding<kBits, 32, true>;

  template <typename Visit>
  static HWY_INLINE void unpack(const TileBlock& block, const Visit& visit) {
    const Words<4> head = block.load(0);
    const Floats scale = float16_at(head[0], 0);
    const Floats offset = hn::Neg(float16_at(head[0], 16));
    // A byte for each group's scale, then one for each group's minimum.
    Words<4> factors;
    factors.at[0] = byte_fields(head[1], 0, 6);
    factors.at[1] = hn::Or(byte_fields(head[3], 0, 4), byte_fields(head[1], 6, 2, 4));
    factors.at[2] = byte_fields(head[2], 0, 6);
    factors.at[3] = hn::Or(byte_fields(head[3], 4, 4), byte_fields(head[2], 6, 2, 4));
    Words<8> high;
    if constexpr (kBits == 5) high = block.load<8>(16);
    Words<8> low;
    HEADRACE_UNROLLED
    for (int index = 0; index < kBlockGroups; ++index) {
      if (index % 2 == 0) low = block.load<8>((kBits == 5 ? 48 : 16) + 16 * index);
      WeightGroup group;
      group.scales[0] = times(scale, field_of_byte(factors, index, 0, 8));
      group.offsets[0] = times(offset, field_of_byte(factors, kBlockGroups + index, 0, 8));
      HEADRACE_UNROLLED
      for (int word = 0; word < kGroupWords; ++word) {
        group.words[word] = byte_fields(low[word], 4 * (index % 2), 4);
        if constexpr (kBits == 5) group.words[word] = hn::Or(group.words[word], byte_fields(high[word], index, 1, 4));
      }
      visit(index, group);
    }
  }
};

template <>
struct Unpacker<BlockType::kQ4K> : UnpackerWithMinimums<4> {};
template <>
struct Unpacker<BlockType::kQ5K> : UnpackerWithMinimums<5> {};

template <>
struct Unpacker<BlockType::kQ6K> {
  using Codes = Coding<6, 16, false>;

  template <typename Visit>
  static HWY_INLINE void unpack(const TileBlock& block, const Visit& visit) {
    const Floats scale = float16_at(block.load(194)[3], 16);
    const Words<4> scales = block.load(192);
    Words<8> high;
    Words<8> low[2];
    HEADRACE_UNROLLED
    for (int index = 0; index < kBlockGroups; ++index) {
      if (index % 4 == 0) high = block.load<8>(128 + 8 * index);
      if (index % 4 < 2) low[index % 2] = block.load<8>(64 * (index / 4) + 32 * (index % 2));
      WeightGroup group;
      HEADRACE_UNROLLED
      for (int run = 2 * index; run < 2 * index + 2; ++run) {
        group.scales[run % 2] = times(scale, hn::ShiftRight<24>(shifted(scales[run / 4], 8 * (run % 4) - 24)));
      }
      HEADRACE_UNROLLED
      for (int word = 0; word < kGroupWords; ++word) {
        group.words[word] = hn::Or(byte_fields(low[index % 2][word], 4 * (index / 2 % 2), 4),
                                   byte_fields(high[word], 2 * (index % 4), 2, 4));
      }
      visit(index, group);
    }
  }
};

template <>
struct Unpacker<BlockType::kIq4Xs> {
  using Codes = Coding<8, 32, false>;

  template <typename Visit>
  static HWY_INLINE void unpack(const TileBlock& block, const Visit& visit) {
    const Words<4> head = block.load(0);
    const Floats scale = float16_at(head[0], 0);
    HEADRACE_UNROLLED
    for (int index = 0; index < kBlockGroups; ++index) {
      const Words<4> codes = block.load(8 + 16 * index);
      const Ints code = hn::Or(field(head[1], 4 * index, 4), field(head[0], 16 + 2 * index, 2, 4));
      WeightGroup group;
      group.scales[0] = times(scale, hn::Sub(code, hn::Set(kInts, 32)));
      HEADRACE_UNROLLED
      for (int word = 0; word < kGroupWords; ++word) {
        group.words[word] = looked_up(kNonLinearValues, Codes::kZero, nibbles(codes, word));
      }
      visit(index, group);
    }
  }
};

}  // namespace headrace::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

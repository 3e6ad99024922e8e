// GGUF's blocks on a device. Every array begins with the dimensions [rows, blocks].
#include "kernels/block_tables.h"
#include "kernels/on_device/decoding.h"
#include "kernels/on_device/unpacking.h"

namespace headrace::on_device {
namespace {

using enum DeviceOperation;

constexpr PairTable kNonLinearPairs = pairs_of(kNonLinearValues, false);
constexpr PairTable kDoubledE2M1Pairs = pairs_of(kDoubledE2M1Values, false);
constexpr std::array<float, 256> kHalvedPowers = powers_of_two(128);
constexpr std::array<float, 2> kPlusAndMinus{1, -1};

// Some bytes of a block. They come in runs, and a run gives all its lowest fields, then the next lowest, and so on.
struct Fields {
  int first_byte;
  int bytes;
  int run_bytes;
  int bits;
};

class Blocks {
 public:
  Blocks(DeviceProgram& program, DeviceArray bytes, DeviceArray values)
      : program_(program), bytes_(std::move(bytes)), values_(std::move(values)) {}

  void decode(BlockType type) {
    using enum BlockType;
    switch (type) {
      case kQ40:
        return write(centre(program_, codes({2, 16, 16, 4}), 8), halves(0, 1));
      case kQ41:
        return write_with_offsets(codes({4, 16, 16, 4}), halves(0, 2));
      case kQ50:
        return write(centre(program_, codes({6, 16, 16, 4}, {2, 4, 1, 1}), 16), halves(0, 1));
      case kQ51:
        return write_with_offsets(codes({8, 16, 16, 4}, {4, 4, 1, 1}), halves(0, 2));
      case kQ80:
        return write(bytes(2, 32).as(DType::kI8), halves(0, 1));
      case kQ2K:
        return write_with_minimums(codes({16, 64, 32, 2}), codes({0, 16, 16, 4}), 80);
      case kQ3K:
        return write(centre(program_, codes({32, 64, 32, 2}, {0, 32, 32, 1}), 4),
                     times(centre(program_, codes({96, 8, 8, 4}, {104, 4, 4, 2}), 32), halves(108, 1)));
      case kQ4K:
        return write_with_minimums(codes({16, 128, 32, 4}), six_bit_factors(), 0);
      case kQ5K:
        return write_with_minimums(codes({48, 128, 32, 4}, {16, 32, 32, 1}), six_bit_factors(), 0);
      case kQ6K:
        return write(centre(program_, codes({0, 128, 64, 4}, {128, 64, 32, 2}), 32),
                     times(bytes(192, 16).as(DType::kI8), halves(208, 1)));
      case kIq4Nl:
        return write_looked_up(bytes(2, 16), kNonLinearPairs, halves(0, 1));
      case kIq4Xs:
        return write_looked_up(bytes(8, 128), kNonLinearPairs,
                               times(centre(program_, codes({4, 4, 1, 4}, {2, 2, 1, 2}), 32), halves(0, 1)));
      case kMxfp4:
        return write_looked_up(bytes(1, 16), kDoubledE2M1Pairs,
                               look_up(program_, bytes(0, 1), constant(kHalvedPowers, DType::kF32)));
    }
  }

 private:
  DeviceArray bytes(int first, int count) const { return bytes_.slice(2, first, count); }

  // So many float16s, as float32s.
  DeviceArray halves(int first_byte, int count) {
    return widen_scales(program_, bytes(first_byte, 2 * count), DType::kF16);
  }

  DeviceArray codes(Fields fields) {
    const DeviceArray runs = bytes(fields.first_byte, fields.bytes).split(2, {-1, fields.run_bytes});
    return unpack_fields(program_, runs, 2, fields.bits).flattened(2);
  }

  DeviceArray codes(Fields low, Fields high) {
    const DeviceArray joined = codes(low);
    return program_.add(kAdd, joined, {joined, codes(high)}, 1 << low.bits);
  }

  // The eight scales of Q4_K and Q5_K, and then the eight minimums. The first four of each have a byte of their own,
  // whose top two bits belong to the last four.
  DeviceArray six_bit_factors() {
    static constexpr std::array<std::uint8_t, 1> kSix{6};
    const DeviceArray own = bytes(4, 8).split(2, {2, 4});
    const DeviceArray factors = program_.allocate(DType::kU8, {bytes_.sizes[0], bytes_.sizes[1], 2, 8});
    program_.add(kMask, factors.slice(3, 0, 4), {own}, 63);
    const DeviceArray high =
        program_.add(kShift, program_.allocate(DType::kU8, own.sizes), {own, constant(kSix, DType::kU8)});
    program_.add(kAdd, factors.slice(3, 4, 4), {codes({12, 4, 4, 4}).split(2, {2, 4}), high}, 16);
    return factors.flattened(2);
  }

  DeviceArray times(const DeviceArray& values, const DeviceArray& factors) {
    return program_.add(kMultiply, program_.allocate(DType::kF32, values.sizes), {values, factors});
  }

  // A block's values are divided evenly among its scales.
  void write(const DeviceArray& codes, const DeviceArray& scales) {
    const Shape groups{scales.sizes[2], -1};
    program_.add(kMultiply, values_.split(2, groups), {codes.split(2, groups), scales.split(2, groups)});
  }

  // `factors` has a block's scales, and then as many offsets.
  void write_with_offsets(const DeviceArray& codes, const DeviceArray& factors) {
    const std::int64_t count = factors.sizes[2] / 2;
    const Shape groups{count, -1};
    program_.add(kMultiplyAdd, values_.split(2, groups),
                 {codes.split(2, groups), factors.slice(2, 0, count).split(2, groups),
                  factors.slice(2, count, count).split(2, groups)});
  }

  // `factors` has integers: the scales, and then the minimums. Each kind has a float16 to be multiplied by.
  void write_with_minimums(const DeviceArray& codes, const DeviceArray& factors, int halves_byte) {
    const DeviceArray units = times(bytes(halves_byte, 4).as(DType::kF16), constant(kPlusAndMinus, DType::kF32));
    write_with_offsets(codes, times(factors.split(2, {2, -1}), units.split(2, {2, 1})).flattened(2));
  }

  // Each scale has 16 bytes, whose low halves come first.
  void write_looked_up(const DeviceArray& bytes, const PairTable& pairs, const DeviceArray& scales) {
    const DeviceArray codes = look_up_pairs(program_, bytes.split(2, {-1, 16}), pairs).transposed(3, 4);
    program_.add(kMultiply, values_.split(2, {-1, 2, 16}), {codes, scales.split(2, {-1, 1, 1})});
  }

  DeviceProgram& program_;
  DeviceArray bytes_;
  DeviceArray values_;
};

}  // namespace

void decode_blocks(DeviceProgram& program, const BlockLayout& layout, const PlacedRows& rows,
                   const DeviceArray& values) {
  Blocks(program, rows.plane(0).split(1, {-1, layout.bytes}), values.split(1, {-1, layout.values})).decode(layout.type);
}

}  // namespace headrace::on_device

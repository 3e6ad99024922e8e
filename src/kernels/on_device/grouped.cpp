// Weights whose codes, scales and zeros are planes of their own, on a device.
#include "kernels/codecs/grouped.h"

#include "kernels/on_device/decoding.h"
#include "kernels/on_device/unpacking.h"

namespace headrace::on_device {
namespace {

using enum DeviceOperation;

// `matrix` has every row of the plane's grid rows, and this leaves those that were asked for.
DeviceArray own_rows(const DeviceArray& matrix, const PlacedRows& rows, std::size_t plane) {
  return matrix.slice(0, rows.first_row % rows.codec->encoding().planes[plane].block_rows, rows.rows);
}

DeviceArray as_matrix(const DeviceArray& dense, std::int64_t columns) {
  return dense.flattened(0).split(0, {-1, columns});
}

// From words of [rows, columns], each of which holds the codes of consecutive rows.
DeviceArray unpack_down(DeviceProgram& program, const DeviceArray& words, int bits) {
  const DeviceArray bytes = words.split(1, {-1, 4}).transposed(1, 2);
  return as_matrix(unpack_fields(program, bytes, 1, bits), bytes.sizes[2]);
}

// The same for 3 bits, where three words hold 32 rows.
DeviceArray unpack_three_bits_down(DeviceProgram& program, const DeviceArray& words) {
  const DeviceArray streams = program.copy(words.split(1, {-1, 4}).split(0, {-1, 3}).transposed(1, 2), DType::kU8);
  const DeviceArray codes = unpack_stream(program, streams.flattened(2), 3).transposed(1, 2);
  return as_matrix(program.copy(codes, DType::kU8), codes.sizes[2]);
}

// The low half of a word has the even columns, and the high half the odd ones.
DeviceArray unpack_awq(DeviceProgram& program, const DeviceArray& words) {
  return unpack_fields(program, words.split(1, {-1, 2, 2}).transposed(2, 3), 2, 4).flattened(1);
}

// What the codes stand for. A row may have padding at its end.
DeviceArray grouped_codes(DeviceProgram& program, const GroupedLayout& layout, const PlacedRows& rows) {
  const DeviceArray bytes = rows.plane(kCodesPlane);
  switch (layout.codes) {
    case Codes::kFloat8E4M3:  // PyTorch has no arithmetic in fp8, and float16 holds both kinds exactly.
      return program.copy(bytes.as(DType::kF8E4M3), DType::kF16);
    case Codes::kFloat8E5M2:
      return program.copy(bytes.as(DType::kF8E5M2), DType::kF16);
    case Codes::kInt8:
      return bytes.as(DType::kI8);
    case Codes::kPacked: {
      const DeviceArray codes = unpack_stream(program, bytes, layout.bits);
      return layout.zeros == Zeros::kNone ? centre(program, codes, 1 << (layout.bits - 1)) : codes;
    }
    case Codes::kE2M1Down: {
      const DeviceArray pairs = look_up_pairs(program, bytes, pairs_of(layout.codes)).transposed(1, 2);
      return own_rows(as_matrix(program.copy(pairs, DType::kF16), rows.columns), rows, kCodesPlane);
    }
    default:
      return look_up_pairs(program, bytes, pairs_of(layout.codes)).flattened(1);
  }
}

DeviceArray grouped_scales(DeviceProgram& program, const GroupedLayout& layout, const PlacedRows& rows) {
  static constexpr std::array<float, 1> k127{127};
  DeviceArray scales = widen_scales(program, rows.plane(kScalesPlane), layout.scale);
  if (layout.factor == Factor::kNone) return scales;
  const DeviceArray factor = layout.factor == Factor::kOver127 ? constant(k127, DType::kF32)
                                                               : rows.plane(factor_plane(layout)).as(DType::kF32);
  return program.add(layout.factor == Factor::kMultiplier ? kMultiply : kDivide, scales, {scales, factor});
}

DeviceArray grouped_zeros(DeviceProgram& program, const GroupedLayout& layout, const PlacedRows& rows) {
  const DeviceArray bytes = rows.plane(kZerosPlane);
  if (layout.zeros == Zeros::kInt8) return program.copy(bytes.as(DType::kI8), DType::kF32);
  return program.copy(own_rows(unpack_down(program, bytes, layout.bits), rows, kZerosPlane), DType::kF32);
}

DeviceArray transposed_codes(DeviceProgram& program, const TransposedLayout& layout, const PlacedRows& rows) {
  const DeviceArray bytes = rows.plane(kCodesPlane);
  if (layout.packing == Packing::kAwq) {
    return unpack_awq(program, own_rows(as_matrix(bytes, rows.columns / 2), rows, kCodesPlane));
  }
  const DeviceArray words = as_matrix(bytes, 4 * rows.columns);
  const bool spans_words = layout.bits == 3;
  return own_rows(spans_words ? unpack_three_bits_down(program, words) : unpack_down(program, words, layout.bits), rows,
                  kCodesPlane);
}

DeviceArray transposed_zeros(DeviceProgram& program, const TransposedLayout& layout, DeviceArray bytes) {
  if (layout.packing == Packing::kAwq) return unpack_awq(program, bytes);
  if (layout.packing == Packing::kGptqV2) return unpack_stream(program, bytes, layout.bits);
  if (layout.bits == 3) {
    const DeviceArray zeros = unpack_stream(program, bytes, 3);
    return program.add(kMask, zeros, {program.add(kAddNumber, zeros, {zeros}, 1)}, 7);
  }
  const DeviceArray words = bytes.as(DType::kI32);
  bytes = program.add(kAddNumber, program.allocate(DType::kI32, words.sizes), {words}, missing_from_zeros(layout));
  return unpack_stream(program, bytes.as(DType::kU8), layout.bits);
}

}  // namespace

void decode_grouped(DeviceProgram& program, const GroupedLayout& layout, const PlacedRows& rows,
                    const DeviceArray& values) {
  const bool is_scattered = layout.scattered_groups > 0;
  const Groups groups{rows.first_row, layout.group_rows, is_scattered ? 1 : layout.group_columns};
  const auto spread = [&](const DeviceArray& entries) {
    const std::size_t last_plane = rows.codec->encoding().planes.size() - 1;
    return is_scattered ? select_groups(program, entries, 1, rows.plane(last_plane)) : entries;
  };
  DeviceArray codes = grouped_codes(program, layout, rows).slice(1, 0, rows.columns);
  if (layout.zeros != Zeros::kNone) {
    codes = subtract_zeros(program, codes, spread(grouped_zeros(program, layout, rows)), groups);
  }
  apply_scales(program, codes, spread(grouped_scales(program, layout, rows)), groups, values);
}

void decode_transposed(DeviceProgram& program, const TransposedLayout& layout, const PlacedRows& rows,
                       const DeviceArray& values) {
  const bool is_scattered = layout.scattered_groups > 0;
  const Groups groups{rows.first_row, is_scattered ? 1 : layout.group_rows, 1};
  // Each row takes its group's entries while those are still packed, since the rows may be fewer than the groups.
  const auto entries = [&](std::size_t plane, int bits) {
    const DeviceArray bytes = as_matrix(rows.plane(plane), rows.columns * bits / 8);
    return is_scattered ? select_groups(program, bytes, 0, rows.plane(kGroupsPlane)) : bytes;
  };
  const DeviceArray zeros =
      program.copy(transposed_zeros(program, layout, entries(kZerosPlane, layout.bits)), DType::kF32);
  const DeviceArray scales = widen_scales(program, entries(kScalesPlane, element_bits(layout.scale)), layout.scale);
  const DeviceArray codes = subtract_zeros(program, transposed_codes(program, layout, rows), zeros, groups);
  apply_scales(program, codes, scales, groups, values);
}

}  // namespace headrace::on_device

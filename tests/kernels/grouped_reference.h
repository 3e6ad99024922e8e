// Random weights in the grouped and transposed formats, with their values worked out one at a time from the
// definitions.
#pragma once

#include <cmath>
#include <deque>
#include <random>

#include "headrace/internal/codec.h"
#include "headrace/internal/grouped_formats.h"
#include "kernels/codes.h"
#include "kernels/every_target.h"

namespace headrace::testing {

// Kernels have shorter ways for what checkpoints usually hold: scales that are positive and normal, and symmetric
// zeros.
enum class Contents : std::uint8_t { kAny, kUsual };

class RandomPlanes {
 public:
  RandomPlanes(const GroupedLayout& layout, std::int64_t row_count, std::int64_t column_count,
               Contents contents = Contents::kAny)
      : RandomPlanes(grouped_format(layout), layout.scale, row_count, column_count, contents) {
    const std::int64_t groups = std::max(layout.scattered_groups, (columns - 1) / layout.group_columns + 1);
    if (layout.scattered_groups > 0) fill_groups(groups);
    double factor = layout.factor == Factor::kOver127 ? 1.0 / 127 : 1;
    if (layout.factor == Factor::kMultiplier || layout.factor == Factor::kDivisor) {
      const float stored = 0.3F;
      std::memcpy(planes[layout.zeros == Zeros::kNone ? 2 : 3].data(), &stored, sizeof stored);
      factor = layout.factor == Factor::kMultiplier ? stored : 1.0 / stored;
    }
    // Some codes would be infinite or NaN.
    if (layout.codes == Codes::kFloat8E4M3 || layout.codes == Codes::kFloat8E5M2) {
      for (std::byte& code : planes[0]) code &= std::byte{0xDF};
    }
    const std::int64_t row_bits = std::ssize(planes[0]) * 8 / rows;
    for (std::int64_t at = 0; at < rows * columns; ++at) {
      const std::int64_t row = at / columns;
      const std::int64_t column = at % columns;
      const std::int64_t group = layout.scattered_groups > 0 ? group_at(column) : column / layout.group_columns;
      const std::int64_t scale = row / layout.group_rows * groups + group;
      double zero = layout.codes == Codes::kPacked ? 1 << (layout.bits - 1) : 0;
      if (layout.zeros == Zeros::kInt8) zero = static_cast<std::int8_t>(planes[2][scale]);
      if (layout.zeros == Zeros::kPacked) zero = down_words(2, row, group, groups, layout.bits);
      const bool high_first = layout.codes == Codes::kNormalFloat4 || layout.codes == Codes::kFloat4;
      const int code = bits_at(0, row * row_bits + (high_first ? column ^ 1 : column) * layout.bits, layout.bits);
      values.push_back((meaning(layout.codes, code) - zero) * scales_[scale] * factor);
    }
  }

  RandomPlanes(const TransposedLayout& layout, std::int64_t row_count, std::int64_t column_count,
               Contents contents = Contents::kAny)
      : RandomPlanes(transposed_format(layout), layout.scale, row_count, column_count, contents) {
    if (contents == Contents::kUsual)
      std::ranges::fill(planes[2], std::byte(layout.packing == Packing::kGptq ? 0x77 : 0x88));
    if (layout.scattered_groups > 0) fill_groups(layout.scattered_groups);
    const int bits = layout.bits;
    for (std::int64_t at = 0; at < rows * columns; ++at) {
      const std::int64_t row = at / columns;
      const std::int64_t column = at % columns;
      const std::int64_t group = layout.scattered_groups > 0 ? group_at(row) : row / layout.group_rows;
      constexpr int kAwqPlaces[] = {0, 4, 1, 5, 2, 6, 3, 7};
      const bool is_awq = layout.packing == Packing::kAwq;
      const std::int64_t place = is_awq ? column / 8 * 8 + kAwqPlaces[column % 8] : column;
      const int code = is_awq ? bits_at(0, (row * columns + place) * 4, 4) : down_words(0, row, column, columns, bits);
      const std::int64_t first_bit = (group * columns + place) * bits;
      int zero = bits_at(2, first_bit, bits);
      if (layout.packing == Packing::kGptq) {
        int carry = 0;  // From the fields below it in its word.
        for (std::int64_t bit = first_bit / 32 * 32; bits != 3 && bit < first_bit; bit += bits) {
          carry = (bits_at(2, bit, bits) + 1 + carry) >> bits;
        }
        zero = (zero + 1 + carry) % (1 << bits);
      }
      values.push_back((code - zero) * scales_[group * columns + column]);
    }
  }

  RandomPlanes(const RandomPlanes& left, const RandomPlanes& right)
      : format(side_by_side_format(left.format, right.format)),
        rows(left.rows),
        columns(2 * left.columns),
        planes(left.planes) {
    planes.insert(planes.end(), right.planes.begin(), right.planes.end());
    for (std::int64_t at = 0; at < rows * columns; ++at) {
      values.push_back(
          (at % columns < left.columns ? left : right).values[at / columns * left.columns + at % left.columns]);
    }
  }

  // Each plane ends at an unreadable page.
  EncodedRows guarded() {
    EncodedRows all{format.codec, {}, columns, 0, rows, 0, columns};
    for (std::size_t plane = 0; plane < planes.size(); ++plane) {
      all.planes[plane] = static_cast<const std::byte*>(guarded_.emplace_back(planes[plane]).data);
    }
    return all;
  }

  StorageFormat format;
  std::int64_t rows;
  std::int64_t columns;
  std::vector<std::vector<std::byte>> planes;
  std::vector<double> values;

 private:
  RandomPlanes(StorageFormat own, DType scale, std::int64_t row_count, std::int64_t column_count, Contents contents)
      : format(own), rows(row_count), columns(column_count), random_(std::hash<std::string>()(encoding_of(own).name)) {
    for (const Plane& plane : encoding_of(format).planes) {
      for (std::byte& each : planes.emplace_back(plane.bytes_of(0, rows, columns).bytes)) each = std::byte(random_());
    }
    const int width = element_bytes(scale);
    for (std::size_t at = 0; at < planes[1].size(); at += width) {
      const int exponent = static_cast<int>(random_() % 4) - 5;
      // Every type of scale but the powers of two holds these exactly.
      const float eighths = static_cast<float>(random_() % 16) / 8;
      const float factor = contents == Contents::kUsual ? std::max(eighths, 1.0F) : eighths - 1;
      const float value = std::ldexp(scale == DType::kF8E8M0 ? 1.0F : factor, exponent);
      scales_.push_back(value);
      planes[1][at] = std::byte(127 + exponent);
      if (scale != DType::kF8E8M0) cast(&value, DType::kF32, &planes[1][at], scale, 1, 1);
    }
  }

  void fill_groups(std::int64_t count) {
    for (std::size_t at = 0; at < planes.back().size(); ++at)
      planes.back()[at] = std::byte(at % 4 == 0 ? random_() % count : 0);
  }
  std::int64_t group_at(std::int64_t index) const { return bits_at(planes.size() - 1, 32 * index, 8); }

  int bits_at(std::size_t plane, std::int64_t first, int count) const {
    int bits = 0;
    for (int at = 0; at < count; ++at)
      bits |= (std::to_integer<int>(planes[plane][(first + at) / 8]) >> (first + at) % 8 & 1) << at;
    return bits;
  }

  // Entry number `index` of the stream of bits that runs down a column of words.
  int down_words(std::size_t plane, std::int64_t index, std::int64_t column, std::int64_t width, int count) const {
    int bits = 0;
    for (std::int64_t at = 0, bit = index * count; at < count; ++at, ++bit) {
      bits |= bits_at(plane, (bit / 32 * width + column) * 32 + bit % 32, 1) << at;
    }
    return bits;
  }

  static double small_float(int code, int exponent_bits, int mantissa_bits) {
    const int exponent = code >> mantissa_bits & ((1 << exponent_bits) - 1);
    const int mantissa = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    const double size = std::ldexp(mantissa, std::max(exponent, 1) - (1 << (exponent_bits - 1)) + 1 - mantissa_bits);
    return code >> (exponent_bits + mantissa_bits) != 0 ? -size : size;
  }

  // The Python tests compare the two tables with bitsandbytes' own.
  static double meaning(Codes codes, int code) {
    if (codes == Codes::kNormalFloat4) return kNormalFloat4Values[code];
    if (codes == Codes::kFloat4) return kFloat4Values[code];
    if (codes == Codes::kFloat8E4M3) return small_float(code, 4, 3);
    if (codes == Codes::kFloat8E5M2) return small_float(code, 5, 2);
    if (codes == Codes::kE2M1) return small_float(code, 2, 1);
    return codes == Codes::kInt8 ? static_cast<std::int8_t>(code) : code;
  }

  std::mt19937 random_;
  std::vector<double> scales_;
  std::deque<Guarded> guarded_;
};

}  // namespace headrace::testing

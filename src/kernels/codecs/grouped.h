// What the codecs of grouped and transposed formats share with their kernels.
#pragma once

#include <algorithm>

#include "headrace/internal/codec.h"
#include "headrace/internal/grouped_formats.h"
#include "kernels/codes.h"

namespace headrace {

inline constexpr std::size_t kCodesPlane = 0;
inline constexpr std::size_t kScalesPlane = 1;
inline constexpr std::size_t kZerosPlane = 2;
inline constexpr std::size_t kGroupsPlane = 3;  // Of a transposed format.

// For a layout that has one.
inline std::size_t factor_plane(const GroupedLayout& layout) {
  return layout.zeros == Zeros::kNone ? kZerosPlane : kZerosPlane + 1;
}

struct ScaleFactor {
  float multiplier = 1;
  float divisor = 1;
};
ScaleFactor scale_factor(const GroupedLayout& layout, const EncodedRows& weight);

// A product for an [outputs, inputs] weight with scattered groups, and whether it takes this one.
bool can_add_as_gptq(const GroupedLayout& layout, const EncodedRows& weight);
void add_as_gptq(const ConstMatrix& x, const GroupedLayout& layout, const EncodedRows& weight, const Matrix& y);

// An entry of a plane of groups. The checkpoint's reader has checked them, but the file may have changed since.
inline std::int64_t checked_group(const std::byte* groups, std::int64_t index, std::int64_t count) {
  return std::min<std::int64_t>(value_at<std::uint32_t>(groups, index), count - 1);
}

// The planes of a block of a weight in a transposed format. Rows count from the block's first.
class TransposedPlanes {
 public:
  TransposedPlanes(const TransposedLayout& layout, const EncodedRows& block);

  // A line is a row of the tensor qweight, which for GPTQ holds several of the weight's.
  std::int64_t line_bytes() const { return line_bytes_; }
  // The line with the first bit of the row's codes, and that bit's place in a word.
  const std::byte* line(std::int64_t row) const { return codes_ + bit_of(row) / 32 * line_bytes_; }
  int shift(std::int64_t row) const { return static_cast<int>(bit_of(row) % 32); }

  // Groups count from the first that the planes hold.
  std::int64_t group_of(std::int64_t row) const {
    return groups_ != nullptr ? checked_group(groups_, row, layout_.scattered_groups)
                              : (first_in_group_ + row) / layout_.group_rows;
  }
  // How many groups the planes hold for so many rows.
  std::int64_t group_count(std::int64_t rows) const {
    return groups_ != nullptr ? layout_.scattered_groups : group_of(rows - 1) + 1;
  }
  const std::byte* scales(std::int64_t group) const { return scales_ + group * scales_bytes_; }
  const std::byte* zeros(std::int64_t group) const { return zeros_ + group * zeros_bytes_; }

  // Writes a group's zeros for `count` columns, from a multiple of the encoding's column step on.
  void widen_zeros(std::int64_t group, std::int64_t first, std::int64_t count, float* values) const;

 private:
  std::int64_t bit_of(std::int64_t row) const { return (first_in_block_ + row) * bits_a_row_; }

  const TransposedLayout& layout_;
  const std::byte* codes_;
  const std::byte* scales_;
  const std::byte* zeros_;
  const std::byte* groups_;
  std::int64_t bits_a_row_;  // That a row takes of a column of words.
  std::int64_t line_bytes_;
  std::int64_t scales_bytes_;
  std::int64_t zeros_bytes_;
  std::int64_t first_in_block_;
  std::int64_t first_in_group_;
};

}  // namespace headrace

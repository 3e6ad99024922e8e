// The codecs of [outputs, inputs] weights whose codes, scales and zeros are planes of their own.
#include "kernels/codecs/grouped.h"

#include <fmt/format.h>

#include <numeric>
#include <sstream>
#include <vector>

#include "base/arithmetic.h"
#include "headrace/error.h"
#include "kernels/codecs/interned.h"
#include "kernels/codes.h"
#include "kernels/on_device/decoding.h"
#include "kernels/rounded_matrix.h"
#include "kernels/simd.h"

namespace headrace {
namespace {

// In the order of the enumerators.
constexpr std::string_view kCodesWords[] = {"E4M3", "E5M2", "INT", "UINT", "E2M1", "NF4", "FP4", "E2M1-down"};
constexpr std::string_view kZerosWords[] = {"", "zeros", "packed-zeros"};
constexpr std::string_view kFactorWords[] = {"", "multiplied", "divided", "over-127"};
constexpr std::string_view kScatteredWord = "scattered";

// Scaling the inputs once for each grid row costs little beside a product with this many rows.
constexpr std::int64_t kFewestRowsForScaledInputs = 16;

bool is_fp8(Codes codes) { return codes == Codes::kFloat8E4M3 || codes == Codes::kFloat8E5M2; }

// Such as "4-bit UINT 1 x 128 BF16 packed-zeros".
std::string name_of(const GroupedLayout& layout) {
  std::string name =
      fmt::format("{}-bit {} {} x {} {}", layout.bits, kCodesWords[static_cast<int>(layout.codes)],
                  size_in_name(layout.group_rows), size_in_name(layout.group_columns), header_name(layout.scale));
  for (const std::string_view word :
       {kZerosWords[static_cast<int>(layout.zeros)], kFactorWords[static_cast<int>(layout.factor)]}) {
    if (!word.empty()) name += fmt::format(" {}", word);
  }
  if (layout.scattered_groups != 0) name += fmt::format(" {} {}", kScatteredWord, layout.scattered_groups);
  return name;
}

bool is_valid(const GroupedLayout& layout) {
  const auto is_size = [](std::int64_t size) { return size == kWholeDimension || (size > 0 && size <= 1 << 30); };
  const bool is_packed = layout.codes == Codes::kPacked;
  const int own_bits = is_fp8(layout.codes) || layout.codes == Codes::kInt8 ? 8 : 4;
  const bool zeros_fit = layout.zeros == Zeros::kPacked
                             ? is_packed && 32 % std::max(layout.bits, 1) == 0 && layout.group_rows == 1
                             : layout.zeros == Zeros::kNone || layout.codes == Codes::kInt8;
  const bool groups_fit =
      layout.scattered_groups == 0 ||
      (layout.scattered_groups > 0 && layout.scattered_groups <= 1 << 30 && layout.group_columns == kWholeDimension);
  return (is_packed ? layout.bits >= 2 && layout.bits <= 8 : layout.bits == own_bits) && zeros_fit && groups_fit &&
         is_size(layout.group_rows) && is_size(layout.group_columns) &&
         (layout.scale == DType::kF8E8M0 || (is_kernel_dtype(layout.scale) && layout.scale != DType::kF8E5M2));
}

bool has_factor_plane(const GroupedLayout& layout) {
  return layout.factor == Factor::kMultiplier || layout.factor == Factor::kDivisor;
}

std::vector<Plane> planes_of(const GroupedLayout& layout) {
  const int unit_bits = std::lcm(layout.bits, layout.codes == Codes::kPacked ? 32 : 8);
  const auto groups = static_cast<std::uint64_t>(std::max<std::int64_t>(layout.scattered_groups, 1));
  const Plane along_rows{1, unit_bits / layout.bits, static_cast<std::uint64_t>(unit_bits / 8)};
  std::vector<Plane> planes{layout.codes == Codes::kE2M1Down ? Plane{2, 1, 1} : along_rows,
                            {layout.group_rows, layout.group_columns, groups * element_bytes(layout.scale)}};
  if (layout.zeros == Zeros::kInt8) planes.push_back({layout.group_rows, layout.group_columns, groups});
  if (layout.zeros == Zeros::kPacked) planes.push_back({32 / layout.bits, layout.group_columns, groups * 4});
  if (has_factor_plane(layout)) planes.push_back({kWholeDimension, kWholeDimension, sizeof(float)});
  if (layout.scattered_groups > 0) planes.push_back({kWholeDimension, 1, sizeof(std::int32_t)});
  return planes;
}

// The scales and zeros of the groups that a block's columns fall in, for one of its rows at a time.
class RowGroups {
 public:
  RowGroups(const GroupedLayout& layout, const EncodedRows& block)
      : layout_(layout),
        block_(block),
        first_(block.first_column / layout.group_columns),
        scales_(layout.scattered_groups > 0
                    ? layout.scattered_groups
                    : (block.first_column + block.columns - 1) / layout.group_columns + 1 - first_),
        zeros_(scales_.size(), layout.codes == Codes::kPacked ? static_cast<float>(1 << (layout.bits - 1)) : 0) {}

  void move_to(std::int64_t row) {
    const std::int64_t count = std::ssize(scales_);
    widen_scales(layout_.scale, block_.grid_row(kScalesPlane, row), first_, count, scales_.data());
    if (layout_.factor != Factor::kNone) {
      const ScaleFactor factor = scale_factor(layout_, block_);
      for (float& scale : scales_) scale = scale * factor.multiplier / factor.divisor;
    }
    if (layout_.zeros == Zeros::kNone) return;
    const std::byte* const zeros = block_.grid_row(kZerosPlane, row);
    if (layout_.zeros == Zeros::kInt8) return widen_codes(Codes::kInt8, 8, zeros, first_, count, zeros_.data());
    const std::int64_t shift = (block_.first_row + row) * layout_.bits % 32;
    for (std::int64_t at = 0; at < count; ++at) {
      zeros_[at] =
          static_cast<float>(value_at<std::uint32_t>(zeros, first_ + at) >> shift & ((1U << layout_.bits) - 1));
    }
  }

  // Writes `scale * (code - zero)` for each of the block's columns. The two may be the same array.
  void apply(const float* codes, float* values) const {
    if (layout_.scattered_groups > 0) return apply_scattered(codes, values);
    std::int64_t at = 0;
    if (layout_.group_columns == 1) {
      for (; at < block_.columns; ++at) values[at] = (codes[at] - zeros_[at]) * scales_[at];
      return;
    }
    for (std::int64_t group = 0; group < std::ssize(scales_); ++group) {
      const std::int64_t end =
          std::min(block_.columns, (first_ + group + 1) * layout_.group_columns - block_.first_column);
      const float scale = scales_[group];
      const float zero = zeros_[group];
      for (; at < end; ++at) values[at] = (codes[at] - zero) * scale;
    }
  }

 private:
  void apply_scattered(const float* codes, float* values) const {
    const std::byte* const groups = block_.planes[block_.codec->encoding().planes.size() - 1];
    for (std::int64_t at = 0; at < block_.columns; ++at) {
      const std::size_t group = checked_group(groups, block_.first_column + at, layout_.scattered_groups);
      values[at] = (codes[at] - zeros_[group]) * scales_[group];
    }
  }

  const GroupedLayout& layout_;
  const EncodedRows& block_;
  std::int64_t first_;
  std::vector<float> scales_;
  std::vector<float> zeros_;
};

class GroupedCodec final : public Codec {
 public:
  GroupedCodec(std::string name, const GroupedLayout& layout)
      : Codec({std::move(name), planes_of(layout)}), layout_(layout) {}

  void decode(const EncodedRows& tile, const Matrix& values) const override {
    RowGroups groups(layout_, tile);
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      float* const out = values.data + row * values.row_stride;
      const std::byte* const codes = tile.grid_row(kCodesPlane, row);
      if (layout_.codes == Codes::kE2M1Down) {
        widen_e2m1_halves(codes + tile.first_column, (tile.first_row + row) % 2 == 1, tile.columns, out);
      } else {
        widen_codes(layout_.codes, layout_.bits, codes, tile.first_column, tile.columns, out);
      }
      if (row == 0 || (tile.first_row + row) % layout_.group_rows == 0) groups.move_to(row);
      groups.apply(out, out);
    }
  }

  bool decode_on_device(DeviceProgram& program, const PlacedRows& rows, const DeviceArray& values) const override {
    on_device::decode_grouped(program, layout_, rows, values);
    return true;
  }

  // The kernels of plain fp8 serve where the scales can be moved to the outputs or to the inputs.
  void multiply_add(const ConstMatrix& x, const EncodedRows& weight, Orientation orientation,
                    const Matrix& y) const override {
    if (is_fp8(layout_.codes) && orientation == Orientation::kOutIn && layout_.scattered_groups == 0) {
      if (layout_.group_rows >= kFewestRowsForScaledInputs) return add_with_scaled_inputs(x, weight, y);
      if (layout_.group_columns == kWholeDimension) return add_with_scaled_outputs(x, weight, y);
    }
    if (orientation == Orientation::kOutIn && can_add_as_gptq(layout_, weight))
      return add_as_gptq(x, layout_, weight, y);
    Codec::multiply_add(x, weight, orientation, y);
  }

  bool has_integer_product() const override {
    const bool has_whole_groups =
        layout_.group_columns % kGroupValues == 0 || (layout_.codes == Codes::kE2M1 && layout_.group_columns == 16);
    return !is_fp8(layout_.codes) && layout_.codes != Codes::kE2M1Down && layout_.bits % 4 == 0 &&
           layout_.scattered_groups == 0 && has_whole_groups;
  }

  IntegerInputs integer_inputs() const override { return {.evens_first = layout_.bits == 4}; }

  void add_integer_product(const RoundedMatrix& x, const EncodedRows& weight, const Matrix& y) const override {
    simd::add_grouped_products(x, layout_, weight, y);
  }

 private:
  StoredMatrix codes_of(const EncodedRows& block) const {
    return {block.planes[kCodesPlane] + block.first_column,
            layout_.codes == Codes::kFloat8E4M3 ? DType::kF8E4M3 : DType::kF8E5M2, block.rows, block.columns,
            block.row_length};
  }

  void add_with_scaled_inputs(const ConstMatrix& x, const EncodedRows& weight, const Matrix& y) const {
    RowGroups groups(layout_, weight);
    std::vector<float> scaled(x.rows * x.columns);
    for (std::int64_t row = 0, count = 0; row < weight.rows; row += count) {
      count = std::min(weight.rows - row, layout_.group_rows - (weight.first_row + row) % layout_.group_rows);
      groups.move_to(row);
      for (std::int64_t i = 0; i < x.rows; ++i) groups.apply(x.data + i * x.row_stride, &scaled[i * x.columns]);
      simd::add_dot_products({scaled.data(), x.rows, x.columns, x.columns}, codes_of(weight.with_rows(row, count)),
                             {y.data + row, y.rows, count, y.row_stride});
    }
  }

  void add_with_scaled_outputs(const ConstMatrix& x, const EncodedRows& weight, const Matrix& y) const {
    std::vector<float> sums(x.rows * weight.rows);
    simd::add_dot_products(x, codes_of(weight), {sums.data(), x.rows, weight.rows, weight.rows});
    const std::int64_t first = weight.first_row % layout_.group_rows;
    std::vector<float> scales(divide_up(first + weight.rows, layout_.group_rows));
    widen_scales(layout_.scale, weight.planes[kScalesPlane], 0, std::ssize(scales), scales.data());
    const ScaleFactor factor = scale_factor(layout_, weight);
    for (float& scale : scales) scale = scale * factor.multiplier / factor.divisor;
    for (std::int64_t i = 0; i < x.rows; ++i) {
      for (std::int64_t row = 0; row < weight.rows; ++row) {
        y.data[i * y.row_stride + row] += sums[i * weight.rows + row] * scales[(first + row) / layout_.group_rows];
      }
    }
  }

  GroupedLayout layout_;
};

}  // namespace

ScaleFactor scale_factor(const GroupedLayout& layout, const EncodedRows& weight) {
  if (!has_factor_plane(layout)) return {.divisor = layout.factor == Factor::kOver127 ? 127.0F : 1.0F};
  const auto factor = value_at<float>(weight.planes[factor_plane(layout)]);
  return layout.factor == Factor::kMultiplier ? ScaleFactor{.multiplier = factor} : ScaleFactor{.divisor = factor};
}

StorageFormat grouped_format(const GroupedLayout& layout) {
  if (is_valid(layout)) return interned<GroupedCodec>(name_of(layout), layout);
  throw ArgumentError(fmt::format("No codec reads {}. Use the model's unquantized weights.", name_of(layout)));
}

std::optional<StorageFormat> grouped_format_named(std::string_view name) {
  std::istringstream words{std::string(name)};
  std::string bits, codes, rows, times, columns, scale;
  words >> bits >> codes >> rows >> times >> columns >> scale;
  GroupedLayout layout{enumerator_named<Codes>(kCodesWords, codes), static_cast<int>(size_named(bits) % 16),
                       dtype_from_header_name(scale).value_or(DType::kBool), size_named(rows), size_named(columns)};
  for (std::string word; words >> word;) {
    layout.zeros = std::max(layout.zeros, enumerator_named<Zeros>(kZerosWords, word));
    layout.factor = std::max(layout.factor, enumerator_named<Factor>(kFactorWords, word));
    layout.scattered_groups = size_named(word);
  }
  return is_valid(layout) && name_of(layout) == name ? std::optional(grouped_format(layout)) : std::nullopt;
}

}  // namespace headrace

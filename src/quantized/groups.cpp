#include "quantized/groups.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "headrace/error.h"
#include "headrace/internal/arrangement.h"
#include "headrace/text.h"

namespace headrace::quantized {
namespace {

// The rows and the columns of one matrix's scales. Empty if their shape is no such grid.
Shape grid_of(const RawTensor& scales, const Matrices& matrices) {
  if (element_count(scales.shape) == 1) return {1, 1};
  Shape grid = scales.shape;
  if (matrices.is_stack) {
    if (grid.front() != matrices.count) return {};
    grid.erase(grid.begin());
  }
  // ModelOpt leaves the dimensions within a block in place, with the size 1.
  if (grid.size() == 4 && grid[1] == 1 && grid[3] == 1) return {grid[0], grid[2]};
  while (grid.size() > 2 && grid.back() == 1) grid.pop_back();
  if (grid.size() > 2) return {};
  grid.resize(2, 1);
  return grid;
}

Shape grid_for(Group group, const Matrices& matrices) {
  return {group_count(matrices.rows, group.rows), group_count(matrices.columns, group.columns)};
}

// Zero if there is doubt.
std::int64_t evident_size(std::int64_t length, std::int64_t groups) {
  if (groups == 1) return kWholeDimension;
  const bool is_even = groups > 0 && length % groups == 0;
  return is_even && std::has_single_bit(static_cast<std::uint64_t>(length / groups)) ? length / groups : 0;
}

std::string describe(const GroupedLayout& layout) {
  const auto codes = [&]() -> std::string {
    switch (layout.codes) {
      case Codes::kFloat8E4M3:
        return "fp8";
      case Codes::kFloat8E5M2:
        return "fp8 (e5m2)";
      case Codes::kInt8:
        return "int8";
      case Codes::kPacked:
        return fmt::format("{} bits", layout.bits);
      case Codes::kE2M1:
      case Codes::kE2M1Down:
        return layout.scale == DType::kF8E8M0 ? "MXFP4" : "NVFP4";
      case Codes::kNormalFloat4:
        return "NF4";
      case Codes::kFloat4:
        return "FP4";
    }
    return "";
  };
  const auto groups = [&]() -> std::string {
    const bool has_whole_rows = layout.group_columns == kWholeDimension;
    if (layout.scattered_groups > 0) return "groups in act-order";
    if (layout.group_rows == 1)
      return has_whole_rows ? "a scale for each row" : fmt::format("groups of {}", layout.group_columns);
    if (layout.codes == Codes::kE2M1Down) return fmt::format("groups of {}", layout.group_rows);
    if (layout.group_rows == kWholeDimension && has_whole_rows) return "one scale";
    if (layout.group_rows == kWholeDimension) return fmt::format("a scale for each {} columns", layout.group_columns);
    if (has_whole_rows) return fmt::format("a scale for each {} rows", layout.group_rows);
    return fmt::format("blocks of {} x {}", layout.group_rows, layout.group_columns);
  };
  return fmt::format("{}, {}{}", codes(), groups(), layout.zeros == Zeros::kNone ? "" : ", with zero points");
}

}  // namespace

Matrices::Matrices(Shape shape, bool is_stack)
    : shape(std::move(shape)),
      is_stack(is_stack),
      count(is_stack ? this->shape[0] : 1),
      rows(this->shape[is_stack ? 1 : 0]),
      columns(element_count(this->shape) / count / rows) {}

Matrices matrices_of(const Layer& layer, const RawTensor& scales, int per_byte) {
  Shape shape = layer.codes().shape;
  // The bytes decide, since a shape of 4-bit floats may count either values or pairs.
  const std::int64_t rows = element_count(shape) / shape.back();
  shape.back() = static_cast<std::int64_t>(layer.codes().extent.bytes) / rows * per_byte;
  const bool may_be_kernel = layer.name().ends_with("weight") && element_count(scales.shape) <= shape[0];
  return {shape, shape.size() == 3 && !may_be_kernel};
}

std::int64_t group_count(std::int64_t length, std::int64_t group) { return (length - 1) / group + 1; }

bool fits(Group group, const RawTensor& scales, const Matrices& matrices) {
  return grid_of(scales, matrices) == grid_for(group, matrices);
}

Group group_of(const Layer& layer, const RawTensor& scales, const Matrices& matrices, std::span<const Group> declared) {
  const auto subject = [&] {
    return fmt::format("{} has the shape {}", in_quotes(scales.name), format_shape(scales.shape));
  };
  const Shape grid = grid_of(scales, matrices);
  if (declared.empty()) {
    const Group evident = grid.empty()
                              ? Group{0, 0}
                              : Group{evident_size(matrices.rows, grid[0]), evident_size(matrices.columns, grid[1])};
    if (evident.rows != 0 && evident.columns != 0) return evident;
    fail(fmt::format("{}, and no configuration says how that divides {} of the shape {}", subject(),
                     in_quotes(layer.name()), format_shape(matrices.shape)));
  }
  std::optional<Group> found;
  for (const Group& group : declared) {
    if (grid != grid_for(group, matrices)) continue;
    if (!found) found = group;
    if ((grid[0] > 1 && group.rows != found->rows) || (grid[1] > 1 && group.columns != found->columns)) {
      refuse(subject() + ", and fits several sizes of group in the configuration");
    }
  }
  if (found) return *found;
  Shape wanted = grid_for(declared.front(), matrices);
  if (matrices.is_stack) wanted.insert(wanted.begin(), matrices.count);
  fail(fmt::format("{}, where {} of the shape {} needs {}", subject(), in_quotes(layer.name()),
                   format_shape(matrices.shape), format_shape(wanted)));
}

std::vector<std::int32_t> group_indexes(const Layer& layer, const RawTensor& tensor, std::int64_t inputs,
                                        std::int64_t groups) {
  layer.expect_dtype(tensor, {DType::kI32});
  layer.expect_shape(tensor, {inputs});
  std::vector<std::int32_t> indexes = read_elements<std::int32_t>(tensor);
  const auto stray = std::ranges::find_if(indexes, [&](std::int32_t index) { return index < 0 || index >= groups; });
  if (stray == indexes.end()) return indexes;
  fail(fmt::format("{} names the group {}, where there are {}", in_quotes(tensor.name), *stray, groups));
}

bool are_in_order(std::span<const std::int32_t> indexes, std::int64_t size) {
  for (std::int64_t first = 0, group = 0; first < std::ssize(indexes); first += size, ++group) {
    const auto run = indexes.subspan(first, std::min(size, std::ssize(indexes) - first));
    if (std::ranges::count(run, group) != std::ssize(run)) return false;
  }
  return true;
}

DType scale_dtype(Layer& layer, const RawTensor& scales) {
  layer.expect_dtype(scales, {DType::kF32, DType::kBF16, DType::kF16, DType::kF8E4M3, DType::kF8E8M0, DType::kU8});
  const DType dtype = scales.format.dtype;
  // Tools keep scales in the model's own type, or else in float32.
  if (element_bits(dtype) == 16) layer.original_dtype = dtype;
  return dtype == DType::kU8 ? DType::kF8E8M0 : dtype;
}

Extent factor_extent(const Layer& layer, const RawTensor& factor, const Matrices& matrices) {
  layer.expect_dtype(factor, {DType::kF32});
  const std::int64_t count = element_count(factor.shape);
  if (count != 1 && count != matrices.count) layer.expect_shape(factor, {matrices.count});
  return factor.extent;
}

StoredWeight weight_of(const Layer& layer, const Matrices& matrices, StorageFormat format,
                       std::span<const Extent> planes) {
  StoredWeight weight{layer.name(), matrices.shape, format};
  if (!matrices.is_stack && matrices.shape.size() > 2) {
    weight.shape = {matrices.rows, matrices.columns};
    weight.view = internal::row_major(matrices.shape);
  }
  weight.parts.assign(matrices.count, {format, matrices.rows, {}});
  for (std::size_t index = 0; index < planes.size(); ++index) {
    const Extent& all = planes[index];
    const std::uint64_t bytes = encoding_of(format).planes.at(index).bytes_of(0, matrices.rows, matrices.columns).bytes;
    if (all.bytes != bytes && all.bytes != bytes * matrices.count) {
      fail(fmt::format("the sizes of the tensors that make up {} do not agree", in_quotes(layer.name())));
    }
    for (std::int64_t part = 0; part < matrices.count; ++part) {
      weight.parts[part].planes.push_back({all.source, all.offset + (all.bytes == bytes ? 0 : part * bytes), bytes});
    }
  }
  return weight;
}

QuantizedWeight grouped_weight(const Layer& layer, std::string_view maker, const Matrices& matrices,
                               const GroupedLayout& layout, std::span<const Extent> planes) {
  StorageFormat format;
  try {
    format = grouped_format(layout);
  } catch (const ArgumentError&) {
    refuse(fmt::format("{} has the layout '{}'", in_quotes(layer.name()), describe(layout)));
  }
  return {weight_of(layer, matrices, format, planes),
          maker.empty() ? describe(layout) : fmt::format("{}, {}", maker, describe(layout))};
}

QuantizedWeight scaled_weight(Layer& layer, const Scaled& scaled) {
  const int bits = scaled.codes == Codes::kE2M1 ? 4 : 8;
  const Matrices matrices = matrices_of(layer, scaled.scales, 8 / bits);
  const DType scale = scale_dtype(layer, scaled.scales);
  const Group group = group_of(layer, scaled.scales, matrices, scaled.groups);
  std::vector<Extent> planes{layer.codes().extent, scaled.scales.extent};
  if (scaled.factor_tensor != nullptr) planes.push_back(factor_extent(layer, *scaled.factor_tensor, matrices));
  return grouped_weight(layer, scaled.maker, matrices,
                        {scaled.codes, bits, scale, group.rows, group.columns, Zeros::kNone, scaled.factor}, planes);
}

Codes byte_codes(DType dtype) {
  return dtype == DType::kI8 ? Codes::kInt8 : dtype == DType::kF8E5M2 ? Codes::kFloat8E5M2 : Codes::kFloat8E4M3;
}

}  // namespace headrace::quantized

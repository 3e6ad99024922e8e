// compressed-tensors, which llm-compressor writes. Its configuration has a scheme for each set of layers. A layer's
// scheme is told by its tensors, since the sets are named by patterns and by classes that only a model could resolve.
#include <fmt/format.h>

#include <algorithm>

#include "headrace/text.h"
#include "quantized/makers.h"
#include "quantized/unpacked_planes.h"

namespace headrace::quantized {
namespace {

constexpr std::string_view kCompressedTensors = "compressed-tensors";
constexpr Group kNvfp4Block{1, 16};

struct Scheme {
  bool is_float = false;
  int bits = 8;
  Group group;
  bool is_symmetric = true;
  bool has_group_indexes = false;

  friend bool operator==(const Scheme&, const Scheme&) = default;
};
using Schemes = std::vector<Scheme>;

void check_format(const Json& settings) {
  choice(settings, "format",
         {"dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
          "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"});
}

Scheme scheme_of(const Json& weights) {
  Scheme scheme{choice(weights, "type", {"int", "float"}) == "float"};
  const std::int64_t bits = number(weights, "num_bits", 8);
  if (scheme.is_float ? bits != 4 && bits != 8 : bits < 2 || bits > 8) refuse_setting(weights, "num_bits");
  scheme.bits = static_cast<int>(bits);
  refuse_if_set(weights, "sub_block_structure");
  const std::string strategy = choice(weights, "strategy", {"tensor", "channel", "group", "tensor_group", "block"},
                                      is_set(member(weights, "group_size")) ? "group" : "tensor");
  scheme.group = strategy == "tensor"    ? kWholeMatrix
                 : strategy == "channel" ? kEachRow
                 : strategy == "block"   ? block_size(weights, "block_structure")
                                         : Group{1, group_size(weights, "group_size")};
  scheme.is_symmetric = member(weights, "symmetric") != false;
  if (scheme.is_float && !scheme.is_symmetric) refuse("it has floating-point codes that are not 'symmetric'");
  const Json& order = member(weights, "actorder");
  scheme.has_group_indexes = order == true || order == "group" || order == "dynamic";
  return scheme;
}

// The schemes that pass a test. If none does, a later check of shapes says what is wrong with the first.
template <typename Test>
Schemes narrowed(const Schemes& schemes, Test test) {
  Schemes kept;
  std::ranges::copy_if(schemes, std::back_inserter(kept), test);
  return kept.empty() ? schemes : kept;
}

std::vector<Group> groups_of(const Schemes& schemes) {
  std::vector<Group> groups(schemes.size());
  std::ranges::transform(schemes, groups.begin(), &Scheme::group);
  return groups;
}

// A tensor that some schemes have. It may be missing only if the layer can be in another.
template <typename Test>
const RawTensor* optional_tensor(Layer& layer, const std::string& suffix, const Schemes& schemes, Test has_it) {
  const std::string name = layer.name() + suffix;
  return !schemes.empty() && std::ranges::all_of(schemes, has_it) ? &layer.need({name}) : layer.take({name});
}

// Old versions stored the zero points of symmetric schemes too.
bool is_all_zero(const RawTensor& tensor) {
  return std::ranges::all_of(read_elements<std::uint8_t>(tensor), [](std::uint8_t byte) { return byte == 0; });
}

std::int64_t words_for(std::int64_t count, int bits) { return group_count(count * bits, 32); }

// For packed integers that no codec takes as they are.
void unpack_codes(const Matrices& matrices, GroupedLayout& layout, std::vector<Extent>& planes) {
  planes[0] = unpacked_rows(planes[0], layout.bits, matrices.count * matrices.rows, matrices.columns);
  layout.codes = Codes::kInt8;
  layout.bits = 8;
}

void add_zeros(Layer& layer, const Schemes& schemes, const RawTensor& scales, const Matrices& matrices,
               GroupedLayout& layout, std::vector<Extent>& planes) {
  const RawTensor* const zeros =
      optional_tensor(layer, "_zero_point", schemes, [](const Scheme& each) { return !each.is_symmetric; });
  if (zeros == nullptr) return;
  const bool is_packed = layout.codes == Codes::kPacked;
  layout.zeros = Zeros::kInt8;
  if (is_packed && zeros->format.dtype == DType::kI32) {
    const std::int64_t groups = group_count(matrices.columns, layout.group_columns);
    Shape shape{words_for(group_count(matrices.rows, layout.group_rows), layout.bits), groups};
    if (matrices.is_stack) shape.insert(shape.begin(), matrices.count);
    layer.expect_shape(*zeros, shape);
    if (32 % layout.bits == 0) {
      layout.zeros = Zeros::kPacked;
      planes.push_back(zeros->extent);
      return;
    }
    planes.push_back(unpacked_columns(zeros->extent, layout.bits, matrices.count,
                                      group_count(matrices.rows, layout.group_rows), groups));
    return unpack_codes(matrices, layout, planes);
  }
  if (element_count(zeros->shape) != 1 || element_count(scales.shape) != 1) layer.expect_shape(*zeros, scales.shape);
  if (layout.codes != Codes::kInt8 && is_all_zero(*zeros)) {
    layout.zeros = Zeros::kNone;
    return;
  }
  if (!is_packed && layout.codes != Codes::kInt8)
    refuse(fmt::format("{} shifts floating-point codes", in_quotes(zeros->name)));
  layer.expect_dtype(*zeros, {DType::kI8});
  planes.push_back(zeros->extent);
  if (is_packed) unpack_codes(matrices, layout, planes);
}

void add_group_indexes(Layer& layer, const Schemes& schemes, const Matrices& matrices, GroupedLayout& layout,
                       std::vector<Extent>& planes) {
  const RawTensor* const indexes =
      optional_tensor(layer, "_g_idx", schemes, [](const Scheme& each) { return each.has_group_indexes; });
  if (indexes == nullptr) return;
  // The library fills it with -1 until an order has been chosen.
  layer.expect_dtype(*indexes, {DType::kI32});
  layer.expect_shape(*indexes, {matrices.columns});
  const auto is_unset = [](std::int32_t index) { return index == -1; };
  if (std::ranges::all_of(read_elements<std::int32_t>(*indexes), is_unset)) return;
  const std::int64_t groups = group_count(matrices.columns, layout.group_columns);
  if (are_in_order(group_indexes(layer, *indexes, matrices.columns, groups), layout.group_columns)) return;
  layout.scattered_groups = groups;
  layout.group_columns = kWholeDimension;
  planes.push_back(indexes->extent);
}

QuantizedWeight read_grouped(Layer& layer, Schemes schemes, const RawTensor& scales, const Matrices& matrices,
                             GroupedLayout layout) {
  const Group group = group_of(layer, scales, matrices, groups_of(schemes));
  // Many tools write int8 under these names.
  const std::string_view maker = schemes.empty() && layout.codes == Codes::kInt8 ? "" : kCompressedTensors;
  const int stored_bits = layout.bits;
  schemes = narrowed(schemes, [&](const Scheme& each) { return fits(each.group, scales, matrices); });
  layout.scale = scale_dtype(layer, scales);
  layout.group_rows = group.rows;
  layout.group_columns = group.columns;
  std::vector<Extent> planes{layer.codes().extent, scales.extent};
  add_zeros(layer, schemes, scales, matrices, layout, planes);
  if (layout.codes == Codes::kPacked && 32 % layout.bits != 0 && matrices.columns % 32 != 0) {
    unpack_codes(matrices, layout, planes);
  }
  if (layout.codes == Codes::kE2M1 && layout.scale != DType::kF8E8M0) {
    layout.factor = Factor::kDivisor;
    planes.push_back(factor_extent(layer, layer.need({layer.name() + "_global_scale"}), matrices));
  }
  add_group_indexes(layer, schemes, matrices, layout, planes);
  QuantizedWeight result = grouped_weight(layer, maker, matrices, layout, planes);
  if (layout.bits != stored_bits) result.layout += fmt::format(", from {} bits", stored_bits);
  return result;
}

Shape unpacked_shape(Layer& layer) {
  const RawTensor& tensor = layer.need({layer.name() + "_shape"});
  const Shape& packed = layer.codes().shape;
  layer.expect_dtype(tensor, {DType::kI64, DType::kI32});
  layer.expect_shape(tensor, {std::ssize(packed)});
  Shape shape;
  if (tensor.format.dtype == DType::kI64) {
    shape = read_elements<std::int64_t>(tensor);
  } else {
    std::ranges::copy(read_elements<std::int32_t>(tensor), std::back_inserter(shape));
  }
  if (packed.size() > 3 || !std::equal(packed.begin(), packed.end() - 1, shape.begin()) || shape.back() < 1 ||
      shape.back() > 32 * packed.back()) {
    fail(fmt::format("{} gives the shape {}, which {} of the shape {} cannot hold", in_quotes(tensor.name),
                     format_shape(shape), in_quotes(layer.codes().name), format_shape(packed)));
  }
  return shape;
}

QuantizedWeight read_packed_integers(Layer& layer, Schemes schemes) {
  const RawTensor& scales = layer.need({layer.name() + "_scale"});
  const Shape shape = unpacked_shape(layer);
  const Matrices matrices(shape, shape.size() == 3);
  std::vector<int> widths;
  for (int bits = 2; bits <= 8; ++bits) {
    const auto has_them = [&](const Scheme& each) { return !each.is_float && each.bits == bits; };
    const bool is_allowed = schemes.empty() || std::ranges::any_of(schemes, has_them);
    if (is_allowed && words_for(matrices.columns, bits) == layer.codes().shape.back()) widths.push_back(bits);
  }
  if (widths.size() != 1) {
    fail(fmt::format("{} has the shape {}, which holds rows of {} values in {} of the configuration's widths",
                     in_quotes(layer.codes().name), format_shape(layer.codes().shape), matrices.columns,
                     widths.empty() ? "none" : "several"));
  }
  schemes = narrowed(schemes, [&](const Scheme& each) { return !each.is_float && each.bits == widths[0]; });
  return read_grouped(layer, std::move(schemes), scales, matrices, {Codes::kPacked, widths[0]});
}

QuantizedWeight read_packed_floats(Layer& layer) {
  const RawTensor& scales = layer.need({layer.name() + "_scale"});
  // The formats fix the size of a group, and the type of the scales tells them apart.
  const bool is_nvfp4 = scale_dtype(layer, scales) != DType::kF8E8M0;
  const Scheme scheme{true, 4, is_nvfp4 ? kNvfp4Block : kMicroscalingBlock};
  return read_grouped(layer, {scheme}, scales, matrices_of(layer, scales, 2), {Codes::kE2M1, 4});
}

std::optional<QuantizedWeight> read_layer(Layer& layer, const Schemes& schemes) {
  if (layer.codes().name.ends_with("_packed")) {
    if (schemes.empty() && !layer.has(layer.name() + "_scale")) return std::nullopt;
    layer.expect_dtype(layer.codes(), {DType::kI32, DType::kU8});
    return layer.dtype() == DType::kI32 ? read_packed_integers(layer, schemes) : read_packed_floats(layer);
  }
  const bool is_float = is_fp8(layer.dtype());
  if (is_float ? schemes.empty() : layer.dtype() != DType::kI8) return std::nullopt;
  const std::string name = layer.name() + "_scale";
  const RawTensor* const scales =
      !schemes.empty() && layer.is_named_as_weight() ? &layer.need({name}) : layer.take({name});
  if (scales == nullptr) return std::nullopt;
  const Matrices matrices = matrices_of(layer, *scales);
  // Other tools keep pairs of 4-bit floats in tensors of int8, with scales that are powers of two.
  if (schemes.empty()) layer.expect_dtype(*scales, {DType::kF32, DType::kBF16, DType::kF16});
  return read_grouped(
      layer,
      narrowed(schemes, [&](const Scheme& each) { return each.is_float == is_float && (!is_float || each.bits == 8); }),
      *scales, matrices, {byte_codes(layer.dtype())});
}

}  // namespace

Reader compressed_tensors_reader(const Json& settings) {
  choice(member(settings, "sparsity_config"), "format", {"dense"});
  check_format(settings);
  // Rotations need more than the weights, and pruned experts change the model.
  refuse_if_set(settings, "transform_config");
  refuse_if_set(settings, "moe_sparsity_config");
  Schemes schemes;
  for (const Json& group : member(settings, "config_groups")) {
    check_format(group);
    if (!member(group, "weights").is_object()) continue;
    const Scheme scheme = scheme_of(member(group, "weights"));
    if (std::ranges::find(schemes, scheme) == schemes.end()) schemes.push_back(scheme);
  }
  return [schemes](Layer& layer) { return read_layer(layer, schemes); };
}

}  // namespace headrace::quantized

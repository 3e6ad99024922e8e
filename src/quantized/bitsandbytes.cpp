// bitsandbytes: NF4 and FP4, whose tensors describe themselves, and LLM.int8.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "headrace/text.h"
#include "kernels/codes.h"
#include "quantized/bitsandbytes_planes.h"
#include "quantized/makers.h"

namespace headrace::quantized {
namespace {

constexpr std::string_view kBitsAndBytes = "bitsandbytes";
constexpr std::string_view kState = ".quant_state.bitsandbytes__";

// The codecs have the tables built in.
constexpr float kTableTolerance = 1e-6F;

const RawTensor& need_vector(Layer& layer, const std::string& suffix, DType dtype, std::int64_t length) {
  const RawTensor& tensor = layer.need({layer.name() + suffix});
  layer.expect_dtype(tensor, {dtype});
  layer.expect_shape(tensor, {length});
  return tensor;
}

void check_table(Layer& layer, Codes codes) {
  const RawTensor& tensor = need_vector(layer, ".quant_map", DType::kF32, 16);
  const std::vector<float> table = read_elements<float>(tensor);
  const FloatTable& fixed = codes == Codes::kNormalFloat4 ? kNormalFloat4Values : kFloat4Values;
  for (std::size_t code = 0; code < table.size(); ++code) {
    if (std::abs(table[code] - fixed[code]) <= kTableTolerance) continue;
    refuse(fmt::format("{} is a table of its own", in_quotes(tensor.name)));
  }
}

// `quant_storage` may label the bytes as any type, so only their number counts.
Shape shape_in(const Json& state, const Layer& layer, const RawTensor& state_tensor) {
  const auto bytes = static_cast<std::int64_t>(layer.codes().extent.bytes);
  const Json& sizes = member(state, "shape");
  Shape shape;
  std::int64_t values = 1;
  for (const Json& size : sizes) {
    if (!size.is_number_integer() || size < 1 || size > 2 * bytes / values) break;
    values *= shape.emplace_back(size.get<std::int64_t>());
  }
  if (shape.size() >= 2 && shape.size() == sizes.size() && (values + 1) / 2 == bytes) return shape;
  fail(fmt::format("{} gives the shape {}, and {} has {} bytes", in_quotes(state_tensor.name), in_quotes(sizes.dump()),
                   in_quotes(layer.name()), bytes));
}

BlockScales scales_in(const Json& state, Layer& layer, std::int64_t values) {
  const std::int64_t block_size = number(state, "blocksize"), blocks = group_count(values, block_size);
  if (!state.contains("nested_blocksize"))
    return {need_vector(layer, ".absmax", DType::kF32, blocks).extent, block_size};
  const std::int64_t nested_size = number(state, "nested_blocksize");
  const Json& offset = member(state, "nested_offset");
  if (!offset.is_number()) refuse_setting(state, "nested_offset");
  return {need_vector(layer, ".absmax", DType::kU8, blocks).extent, block_size,
          NestedScales{need_vector(layer, ".nested_quant_map", DType::kF32, 256).extent,
                       need_vector(layer, ".nested_absmax", DType::kF32, group_count(blocks, nested_size)).extent,
                       nested_size, offset.get<float>()}};
}

QuantizedWeight read_4_bits(Layer& layer) {
  const std::string prefix = layer.name() + std::string(kState);
  const auto states = layer.index().starting_with(prefix);
  const RawTensor& state_tensor = layer.need({states.empty() ? prefix + "nf4" : states.front()->name});
  const Json state = json_in(layer, state_tensor);
  const std::string type = choice(state, "quant_type", {"nf4", "fp4"});
  if (type.empty()) refuse_setting(state, "quant_type");
  const Codes codes = type == "nf4" ? Codes::kNormalFloat4 : Codes::kFloat4;
  const Shape shape = shape_in(state, layer, state_tensor);
  const Matrices matrices(shape, shape.size() == 3);
  const std::int64_t values = element_count(shape);
  const BlockScales scales = scales_in(state, layer, values);
  check_table(layer, codes);
  const std::string dtype = choice(state, "dtype", {"float32", "float16", "bfloat16"});
  if (!dtype.empty()) layer.original_dtype = parse_dtype(dtype);

  // A block may cross from one row into the next, but a group of this size lies within both.
  const std::int64_t group = std::gcd(matrices.columns, scales.block_size);
  QuantizedWeight result =
      grouped_weight(layer, kBitsAndBytes, matrices, {codes, 4, DType::kF32, 1, group},
                     std::vector{codes_in_rows(layer.codes().extent, values / matrices.columns, matrices.columns),
                                 scales_of_groups(scales, values, group)});
  result.layout = fmt::format("{}, {}, blocks of {}{}", kBitsAndBytes, type == "nf4" ? "NF4" : "FP4", scales.block_size,
                              scales.nested ? ", double quantization" : "");
  return result;
}

QuantizedWeight read_8_bits(Layer& layer) {
  const RawTensor& scales = layer.need({layer.beside("SCB")});
  // Other values stand for the tiles of old GPUs.
  if (const RawTensor* const order = layer.take({layer.beside("weight_format")})) {
    const auto is_zero = [](std::uint8_t byte) { return byte == 0; };
    if (element_count(order->shape) != 1 || !std::ranges::all_of(read_elements<std::uint8_t>(*order), is_zero)) {
      refuse(fmt::format("{} gives another order than rows", in_quotes(order->name)));
    }
  }
  layer.expect_dtype(scales, {DType::kF32, DType::kF16, DType::kBF16});
  return scaled_weight(layer, {kBitsAndBytes, Codes::kInt8, scales, {&kEachRow, 1}, Factor::kOver127});
}

}  // namespace

Reader bitsandbytes_reader(const Json& settings) {
  choice(settings, "bnb_4bit_quant_type", {"nf4", "fp4"});
  return [is_declared = !settings.is_null()](Layer& layer) -> std::optional<QuantizedWeight> {
    if (layer.codes().name != layer.name()) return std::nullopt;
    const bool is_expected = is_declared && layer.is_named_as_weight();
    if (has_bitsandbytes_state(layer.index(), layer.name()) || (is_expected && layer.dtype() == DType::kU8)) {
      return read_4_bits(layer);
    }
    if (layer.dtype() == DType::kI8 && (is_expected || layer.has(layer.beside("SCB")))) return read_8_bits(layer);
    return std::nullopt;
  };
}

bool has_bitsandbytes_state(const TensorIndex& index, const std::string& name) {
  return std::ranges::any_of(index.starting_with(name + "."), [&](const RawTensor* tensor) {
    const std::string_view rest = std::string_view(tensor->name).substr(name.size());
    return rest == ".absmax" || rest.starts_with(kState);
  });
}

}  // namespace headrace::quantized

// NVIDIA's Model Optimizer: fp8, int8, NVFP4 and the microscaling formats.
#include <fmt/format.h>

#include <algorithm>

#include "headrace/text.h"
#include "quantized/makers.h"

namespace headrace::quantized {
namespace {

// The groups of a checkpoint's algorithms, for each kind of codes.
struct Groups {
  std::vector<Group> bytes;
  std::vector<Group> nvfp4;
  std::vector<Group> mxfp4;
};

void add_once(std::vector<Group>& groups, Group group) {
  if (std::ranges::find(groups, group) == groups.end()) groups.push_back(group);
}

// The others scale a layer's inputs first (AWQ, SmoothQuant), add a product of low rank, or pack differently.
void add_algorithm(const Json& settings, Groups& groups) {
  const std::string algorithm = choice(settings, "quant_algo",
                                       {"fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "w8a16", "mxfp8", "nvfp4",
                                        "w4a16_nvfp4", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "mixed_precision"});
  // hf_quant_config.json has the size beside the algorithm, and config.json has it as compressed-tensors would.
  const Json& weights = member(member(member(settings, "config_groups"), "group_0"), "weights");
  const Json& sized = is_set(member(settings, "group_size")) ? settings : weights;
  if (algorithm == "fp8") {
    add_once(groups.bytes, kWholeMatrix);
  } else if (algorithm == "fp8_per_channel_per_token" || algorithm == "w8a16") {
    add_once(groups.bytes, kEachRow);
  } else if (algorithm == "fp8_pb_wo") {
    const std::int64_t size = number(sized, "group_size", 128);
    add_once(groups.bytes,
             weights.contains("block_structure") ? block_size(weights, "block_structure") : Group{size, size});
  } else if (algorithm == "mxfp8") {
    add_once(groups.bytes, kMicroscalingBlock);
  } else if (contains_any(algorithm, {"nvfp4"})) {
    add_once(groups.nvfp4, {1, number(sized, "group_size", 16)});
  } else if (contains_any(algorithm, {"mxfp4"})) {
    add_once(groups.mxfp4, kMicroscalingBlock);
  }
}

QuantizedWeight read_bytes(Layer& layer, const RawTensor& scales, std::span<const Group> groups) {
  const Shape& shape = layer.codes().shape;
  // Experts may be [experts, inputs, outputs], and nothing says so but the number of their scales.
  if (shape.size() == 3 && shape[2] > 1 && scales.shape == Shape{shape[0], shape[2]}) {
    if (shape[1] == shape[2]) refuse(fmt::format("{} may be for rows or for columns", in_quotes(scales.name)));
    RawTensor as_row = scales;
    as_row.shape = {shape[0], 1, shape[2]};
    return scaled_weight(layer, {"ModelOpt", byte_codes(layer.dtype()), as_row, {&kEachColumn, 1}});
  }
  return scaled_weight(layer, {"ModelOpt", byte_codes(layer.dtype()), scales, groups});
}

// Llama 4's and gpt-oss's experts are [experts, inputs, outputs], so their pairs and groups run down the columns.
bool has_groups_down(const Layer& layer, const RawTensor& scales) {
  const Shape& shape = layer.codes().shape;
  return shape.size() == 3 && scales.shape.size() == 3 && scales.shape[2] == shape[2] && scales.shape[1] < shape[1];
}

QuantizedWeight read_nvfp4_down(Layer& layer, const RawTensor& scales, const RawTensor& factor,
                                std::vector<Group> groups) {
  const Shape& shape = layer.codes().shape;
  const Matrices matrices({shape[0], 2 * shape[1], shape[2]}, true);
  for (Group& each : groups) std::swap(each.rows, each.columns);
  const Group group = group_of(layer, scales, matrices, groups);
  return grouped_weight(
      layer, "ModelOpt", matrices,
      {Codes::kE2M1Down, 4, DType::kF8E4M3, group.rows, group.columns, Zeros::kNone, Factor::kMultiplier},
      std::vector{layer.codes().extent, scales.extent, factor_extent(layer, factor, matrices)});
}

}  // namespace

Reader modelopt_reader(const Json& declaration) {
  const Json& settings =
      member(declaration, "quantization").is_object() ? member(declaration, "quantization") : declaration;
  Groups groups;
  add_algorithm(settings, groups);
  for (const Json& each : member(settings, "quantized_layers")) add_algorithm(each, groups);
  refuse_if_set(settings, "pre_quant_scale");
  return [groups](Layer& layer) -> std::optional<QuantizedWeight> {
    const bool has_pairs = layer.dtype() == DType::kU8;
    const bool has_codes = has_pairs || is_fp8(layer.dtype()) || layer.dtype() == DType::kI8;
    if (!has_codes || !layer.is_named_as_weight() || layer.codes().name != layer.name()) return std::nullopt;
    const RawTensor& scales = layer.need({layer.beside("weight_scale"), layer.name() + "_scale"});
    if (!has_pairs) return read_bytes(layer, scales, groups.bytes);
    const bool is_nvfp4 = groups.mxfp4.empty() || scales.format.dtype == DType::kF8E4M3;
    if ((is_nvfp4 ? groups.nvfp4 : groups.mxfp4).empty()) {
      fail(fmt::format("{} holds bytes that its 'quant_algo' does not explain", in_quotes(layer.name())));
    }
    if (!is_nvfp4) return scaled_weight(layer, {"ModelOpt", Codes::kE2M1, scales, groups.mxfp4});
    layer.expect_dtype(scales, {DType::kF8E4M3});
    const RawTensor& factor = layer.need({scales.name + "_2"});
    if (has_groups_down(layer, scales)) return read_nvfp4_down(layer, scales, factor, groups.nvfp4);
    return scaled_weight(layer, {"ModelOpt", Codes::kE2M1, scales, groups.nvfp4, Factor::kMultiplier, &factor});
  };
}

}  // namespace headrace::quantized

// fp8 with a scale for each block, row or tensor, as DeepSeek, Qwen, Mistral and fbgemm write it.
#include "quantized/makers.h"

namespace headrace::quantized {
namespace {

constexpr Group kDefaultBlock{128, 128};

// With no settings, only the names that every tool multiplies by are trusted.
std::optional<QuantizedWeight> read_undeclared(Layer& layer) {
  if (!is_fp8(layer.dtype())) return std::nullopt;
  const RawTensor* const scales = layer.take({layer.name() + "_scale_inv", layer.name() + "_scale"});
  if (scales == nullptr) return std::nullopt;
  return scaled_weight(layer, {"", byte_codes(layer.dtype()), *scales});
}

}  // namespace

Reader fp8_reader(const Json& settings) {
  if (settings.is_null()) return read_undeclared;
  choice(settings, "activation_scheme", {"dynamic", "static", "tensor"});
  choice(settings, "scale_fmt", {"float", "ue8m0"});
  choice(settings, "expert_dtype", {"fp8", "fp4"});
  // GPTQModel has this method too, and may store the reciprocals under the same name.
  refuse_if_set(settings, "weight_scale_semantics");
  const bool has_blocks = !member(settings, "weight_block_size").is_null();
  const Group block = has_blocks                                    ? block_size(settings, "weight_block_size")
                      : member(settings, "quant_method") == "mxfp8" ? kMicroscalingBlock
                                                                    : kDefaultBlock;
  return [=](Layer& layer) -> std::optional<QuantizedWeight> {
    const bool has_pairs = layer.dtype() == DType::kI8 || layer.dtype() == DType::kF4;
    if (!has_pairs && !is_fp8(layer.dtype())) return std::nullopt;
    // Despite its name, the first is multiplied by.
    const std::initializer_list<std::string> names{layer.name() + "_scale_inv", layer.name() + "_scale",
                                                   layer.beside("scale"), layer.beside("qscale_weight")};
    const RawTensor* const scales = layer.is_named_as_weight() ? &layer.need(names) : layer.take(names);
    if (scales == nullptr) return std::nullopt;
    if (has_pairs) return scaled_weight(layer, {"", Codes::kE2M1, *scales, {&kMicroscalingBlock, 1}});
    std::vector<Group> groups{block};
    // A checkpoint with blocks may still have one scale for an embedding table.
    if (!has_blocks || scales->shape.size() < layer.codes().shape.size())
      groups.insert(groups.begin() + (has_blocks ? 1 : 0), {kWholeMatrix, kEachRow});
    return scaled_weight(layer, {"", byte_codes(layer.dtype()), *scales, groups});
  };
}

Reader fbgemm_reader(const Json& /*settings*/) {
  return [](Layer& layer) -> std::optional<QuantizedWeight> {
    if (!is_fp8(layer.dtype())) return std::nullopt;
    const RawTensor& scales = layer.need({layer.name() + "_scale"});
    const Shape& shape = layer.codes().shape;
    if (shape.size() != 3) return scaled_weight(layer, {"fbgemm", byte_codes(layer.dtype()), scales, {&kEachRow, 1}});
    // Llama 4's experts are [experts, inputs, outputs]. Their scales are for the outputs, even where shaped as a
    // column.
    RawTensor as_row = scales;
    if (scales.shape == Shape{shape[0], shape[2], 1}) as_row.shape = {shape[0], 1, shape[2]};
    return scaled_weight(layer, {"fbgemm", byte_codes(layer.dtype()), as_row, {&kEachColumn, 1}});
  };
}

}  // namespace headrace::quantized

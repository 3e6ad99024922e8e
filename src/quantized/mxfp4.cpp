// gpt-oss: blocks of 32 floats of 4 bits, each with a power of two.
#include <fmt/format.h>

#include "headrace/text.h"
#include "quantized/makers.h"

namespace headrace::quantized {

Reader mxfp4_reader(const Json& settings) {
  return [is_declared = !settings.is_null()](Layer& layer) -> std::optional<QuantizedWeight> {
    const RawTensor& blocks = layer.codes();
    // transformers' names end in "_blocks", and the original checkpoint's in ".blocks".
    const bool is_original = blocks.name.ends_with(".blocks");
    if (layer.dtype() != DType::kU8 || (!is_original && !blocks.name.ends_with("_blocks"))) return std::nullopt;
    const std::string scales_name = layer.name() + (is_original ? ".scales" : "_scales");
    const bool has_blocks = (blocks.shape.size() == 3 || blocks.shape.size() == 4) && blocks.shape.back() == 16;
    if (!is_declared && !(has_blocks && (layer.is_named_as_weight() || layer.has(scales_name)))) return std::nullopt;
    if (!has_blocks) {
      fail(fmt::format("{} has the shape {}, which is not rows of blocks of 16 bytes", in_quotes(blocks.name),
                       format_shape(blocks.shape)));
    }
    const RawTensor& scales = layer.need({scales_name});
    Shape shape(blocks.shape.begin(), blocks.shape.end() - 1);
    layer.expect_dtype(scales, {DType::kU8, DType::kF8E8M0});
    layer.expect_shape(scales, shape);
    shape.back() *= kMicroscalingBlock.columns;
    const Matrices matrices(shape, shape.size() == 3);
    QuantizedWeight result =
        grouped_weight(layer, "gpt-oss", matrices, {Codes::kE2M1, 4, DType::kF8E8M0, 1, kMicroscalingBlock.columns},
                       std::vector{blocks.extent, scales.extent});
    // transformers' experts are [experts, inputs, outputs].
    if (matrices.is_stack && !is_original) result.weight = transposed(std::move(result.weight));
    return result;
  };
}

}  // namespace headrace::quantized

// ComfyUI's fp8. Its files have no config.json, and mark their layers in one of three ways: a tensor for the whole
// file, an entry of the header's metadata, or a tensor for each layer.
#include <fmt/format.h>

#include "headrace/text.h"
#include "quantized/makers.h"

namespace headrace::quantized {
namespace {

// Nothing if the settings name no format. Its other formats are rotated, or have their scales in tiles.
std::optional<DType> dtype_in(const Json& settings) {
  const std::string format = choice(settings, "format", {"float8_e4m3fn", "float8_e5m2"});
  refuse_if_set(settings, "convrot");
  refuse_if_set(member(settings, "params"), "convrot");
  return format.empty() ? std::nullopt : std::optional(parse_dtype(format));
}

// The metadata may name layers without the prefix that they have in a file of several models.
const Json& entry_for(const Json& layers, std::string_view weight) {
  std::string_view module = weight.substr(0, weight.rfind('.'));
  while (member(layers, module).is_null() && module.find('.') != std::string_view::npos) {
    module.remove_prefix(module.find('.') + 1);
  }
  return member(layers, module);
}

}  // namespace

Reader comfyui_reader(const Json& settings, const RawTensor* marker) {
  const Json& layers = member(settings, "layers");
  for (const Json& each : layers) dtype_in(each);
  return [layers, marker](Layer& layer) -> std::optional<QuantizedWeight> {
    if (leaf_of(layer.codes().name) != "weight") return std::nullopt;
    const std::string old_name = layer.beside("scale_weight"), new_name = layer.beside("weight_scale");
    const bool is_old =
        layer.has(old_name) || (marker != nullptr && !layer.has(new_name) &&
                                layer.name().starts_with(marker->name.substr(0, marker->name.rfind("scaled_fp8"))));
    std::optional<DType> labelled;
    if (const RawTensor* const own = layer.take({layer.beside("comfy_quant")})) {
      const Json own_settings = json_in(layer, *own);
      labelled = dtype_in(own_settings);
      if (!labelled) fail(fmt::format("{} names no format", in_quotes(own->name)));
    } else if (const Json& entry = entry_for(layers, layer.name()); !entry.is_null()) {
      labelled = dtype_in(entry);
    } else if (!is_old || !is_fp8(layer.dtype())) {
      return std::nullopt;
    }
    // fp8 may be stored as bytes. Where it is not, the tensor's own type is the one that ComfyUI's files bear out.
    const DType dtype = layer.dtype() == DType::kU8 ? labelled.value_or(DType::kU8) : layer.dtype();
    if (!is_fp8(dtype)) layer.expect_dtype(layer.codes(), {DType::kF8E4M3, DType::kF8E5M2});
    const RawTensor& scales = is_old ? layer.need({old_name}) : layer.need({new_name});
    return scaled_weight(layer, {"ComfyUI", byte_codes(dtype), scales, std::vector{kWholeMatrix, kEachRow}});
  };
}

}  // namespace headrace::quantized

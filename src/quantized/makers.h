// Each maker's reader of layers. A function here takes the maker's settings, which are null if nothing declares it, and
// throws Unreadable for those that would be misread.
#pragma once

#include <functional>
#include <optional>

#include "quantized/layer.h"
#include "quantized/settings.h"

namespace headrace::quantized {

// Gives nothing, and takes no tensor, if the layer is not in its maker's layouts. Throws Unreadable. It leaves
// `stored_names` to the caller.
using Reader = std::function<std::optional<QuantizedWeight>(Layer&)>;

Reader awq_reader(const Json& settings);
Reader bitsandbytes_reader(const Json& settings);
Reader comfyui_reader(const Json& settings, const RawTensor* marker);  // The tensor that marks an old file, or null.
Reader compressed_tensors_reader(const Json& settings);
Reader fbgemm_reader(const Json& settings);
Reader fp8_reader(const Json& settings);
Reader gptq_reader(const Json& settings);
Reader modelopt_reader(const Json& declaration);
Reader mxfp4_reader(const Json& settings);

// Whether a tensor holds codes of 4 bits, whatever type it is labelled as.
bool has_bitsandbytes_state(const TensorIndex& index, const std::string& name);

}  // namespace headrace::quantized

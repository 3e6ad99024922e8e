// A file's rotary embedding, as transformers describes it.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace headrace::gguf {

class ModelFile;

// These hold one divisor for each frequency. They are part of the configuration, and no weights.
inline constexpr std::string_view kRopeDivisors = "rope_freqs.weight";
inline constexpr std::string_view kLongRopeDivisors = "rope_factors_long.weight";
inline constexpr std::string_view kShortRopeDivisors = "rope_factors_short.weight";

// The `rope_parameters` of a configuration.
nlohmann::json rope_parameters(const ModelFile& file);

// The context that the model had before it was stretched.
std::int64_t original_context(const ModelFile& file);

}  // namespace headrace::gguf

// Reading a declaration's settings. Everything here throws Unreadable for a value that makes no sense.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "checkpoint/model_config.h"
#include "quantized/groups.h"

namespace headrace::quantized {

using Json = nlohmann::json;

// The text of a setting in lower case, or `otherwise` if it is absent or null. It must be one of `known`.
std::string choice(const Json& settings, std::string_view key, std::initializer_list<std::string_view> known,
                   std::string_view otherwise = {});
// A positive whole number. Without `otherwise` it must be there.
std::int64_t number(const Json& settings, std::string_view key, std::optional<std::int64_t> otherwise = {});
// The same, but -1 means kWholeDimension.
std::int64_t group_size(const Json& settings, std::string_view key, std::optional<std::int64_t> otherwise = {});
// A pair of rows and columns.
Group block_size(const Json& settings, std::string_view key);
// For a feature that changes the results, if it is set.
void refuse_if_set(const Json& settings, std::string_view key);
[[noreturn]] void refuse_setting(const Json& settings, std::string_view key);

// The object that a small tensor of bytes holds as text.
Json json_in(const Layer& layer, const RawTensor& tensor);

}  // namespace headrace::quantized

#include "quantized/settings.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/arithmetic.h"
#include "base/ascii.h"
#include "headrace/text.h"

namespace headrace::quantized {
namespace {

bool is_size(const Json& value) { return value.is_number_integer() && value > 0 && value <= (std::int64_t{1} << 31); }

}  // namespace

void refuse_setting(const Json& settings, std::string_view key) {
  const Json& value = member(settings, key);
  if (value.is_null()) fail(fmt::format("the setting '{}' is missing", key));
  refuse(fmt::format("its '{}' is {}", key, in_quotes(value.is_string() ? value.get<std::string>() : value.dump())));
}

std::string choice(const Json& settings, std::string_view key, std::initializer_list<std::string_view> known,
                   std::string_view otherwise) {
  const Json& value = member(settings, key);
  if (value.is_null()) return std::string(otherwise);
  std::string text = value.is_string() ? lower_case(value.get<std::string>()) : "";
  if (std::ranges::find(known, text) == known.end()) refuse_setting(settings, key);
  return text;
}

std::int64_t number(const Json& settings, std::string_view key, std::optional<std::int64_t> otherwise) {
  const Json& value = member(settings, key);
  if (value.is_null() && otherwise) return *otherwise;
  if (!is_size(value)) refuse_setting(settings, key);
  return value.get<std::int64_t>();
}

std::int64_t group_size(const Json& settings, std::string_view key, std::optional<std::int64_t> otherwise) {
  return member(settings, key) == -1 ? kWholeDimension : number(settings, key, otherwise);
}

Group block_size(const Json& settings, std::string_view key) {
  const Json& value = member(settings, key);
  if (!value.is_array() || value.size() != 2 || !is_size(value[0]) || !is_size(value[1])) refuse_setting(settings, key);
  return {value[0].get<std::int64_t>(), value[1].get<std::int64_t>()};
}

void refuse_if_set(const Json& settings, std::string_view key) {
  const Json& value = member(settings, key);
  if (!is_set(value)) return;
  if (value.is_string()) refuse_setting(settings, key);
  refuse(fmt::format("it has the setting '{}'", key));
}

Json json_in(const Layer& layer, const RawTensor& tensor) {
  layer.expect_dtype(tensor, {DType::kU8});
  Json object;
  if (tensor.extent.bytes <= 64 * kKiB) {
    const std::vector<char> text = read_elements<char>(tensor);
    object = parse_json_object({text.data(), text.size()});
  }
  if (object.is_null()) fail(fmt::format("{} does not hold the layer's settings as JSON", in_quotes(tensor.name)));
  return object;
}

}  // namespace headrace::quantized

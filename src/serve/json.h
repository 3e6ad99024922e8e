// JSON from clients and models, whose keys keep their order because a prompt shows them.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace headrace::detail {

using OrderedJson = nlohmann::ordered_json;

// The value that the text holds. It is `discarded` if that is broken, nested more than 64 deep, or has an object of
// more than 1,024 keys. Larger ones would overflow the stack, or take quadratic time.
OrderedJson parse_untrusted(std::string_view text);

// Bytes that are not UTF-8 become U+FFFD.
inline std::string text_of(const OrderedJson& value) {
  return value.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

// Null unless `object` is one and has the key.
const OrderedJson& field(const OrderedJson& object, const std::string& key);

}  // namespace headrace::detail

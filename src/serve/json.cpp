#include "serve/json.h"

#include <vector>

namespace headrace::detail {
namespace {

constexpr std::size_t kDeepest = 64;
constexpr int kMostKeys = 1024;

bool is_within_limits(std::string_view text) {
  std::vector<int> keys;  // Of each value that is open.
  bool is_in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '\0') return false;  // The parser would take it for the end of the text.
    if (c == '"') is_in_string = !is_in_string;
    if (is_in_string) {
      at += c == '\\' ? 1 : 0;
      continue;
    }
    if (c == '{' || c == '[') keys.push_back(0);
    if (keys.empty()) continue;
    if (keys.size() > kDeepest || (c == ':' && ++keys.back() > kMostKeys)) return false;
    if (c == '}' || c == ']') keys.pop_back();
  }
  return true;
}

}  // namespace

OrderedJson parse_untrusted(std::string_view text) {
  return is_within_limits(text) ? OrderedJson::parse(text, nullptr, false)
                                : OrderedJson(OrderedJson::value_t::discarded);
}

const OrderedJson& field(const OrderedJson& object, const std::string& key) {
  static const OrderedJson none;
  const auto found = object.find(key);
  return found == object.end() ? none : *found;
}

}  // namespace headrace::detail

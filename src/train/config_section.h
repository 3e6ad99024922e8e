// One object of a JSON configuration, which remembers the keys that were looked at.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <sstream>

#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace {

class ConfigSection {
 public:
  using Json = nlohmann::json;

  ConfigSection(Json json, std::string prefix) : json_(std::move(json)), prefix_(std::move(prefix)) {}

  [[noreturn]] void refuse(const std::string& key, std::string_view problem) const {
    throw ArgumentError(fmt::format("The configuration's {} {}.", in_quotes(prefix_ + key), problem));
  }

  // Null if it is absent or "auto".
  Json take(const std::string& key) {
    Json value = json_.contains(key) ? std::move(json_[key]) : Json();
    json_.erase(key);
    return value == "auto" ? Json() : value;
  }

  std::optional<double> number(const std::string& key, double least = 0, double most = 1e30) {
    const Json value = take(key);
    if (value.is_null()) return std::nullopt;
    if (value.is_number() && value >= least && value <= most) return value.get<double>();
    refuse(key, fmt::format("is {}. Give a number from {} {}", shown(value), least,
                            most < 1e30 ? fmt::format("to {}", most) : "up"));
  }

  std::optional<std::int64_t> count(const std::string& key, double least = 0, double most = 1e30) {
    const auto value = number(key, least, most);
    if (value && *value != std::floor(*value)) refuse(key, fmt::format("is {}. Give a whole number", *value));
    return value ? std::optional(static_cast<std::int64_t>(std::min(*value, 1e18))) : std::nullopt;
  }

  bool flag(const std::string& key, bool usual = false) {
    const Json value = take(key);
    if (value.is_null() || value.is_boolean()) return value.is_null() ? usual : value.get<bool>();
    refuse(key, fmt::format("is {}. Give true or false", shown(value)));
  }

  std::string text(const std::string& key, const std::string& usual = "") {
    const Json value = take(key);
    if (value.is_null() || value.is_string()) return value.is_null() ? usual : value.get<std::string>();
    refuse(key, fmt::format("is {}. Give a string", shown(value)));
  }

  // As text for parse_size. Empty if it is absent.
  std::string size(const std::string& key) {
    const Json value = take(key);
    if (value.is_null()) return "";
    std::string text = value.is_string() ? value.get<std::string>() : value.dump();
    try {
      parse_size(text, 0);
    } catch (const ArgumentError&) {
      refuse(key, fmt::format("is {}. Give a size, such as \"256MB\"", shown(value)));
    }
    return text;
  }

  ConfigSection section(const std::string& key) {
    Json value = take(key);
    if (!value.is_null() && !value.is_object()) refuse(key, fmt::format("is {}. Give an object", shown(value)));
    return {value.is_null() ? Json::object() : std::move(value), prefix_ + key + "."};
  }

  bool is_empty() const { return json_.empty(); }
  std::string dump() const { return json_.dump(); }

  // Both lists are separated by spaces. `harmless` keys only tune or log. `unsupported` ones must be switched off.
  void finish(const std::string& harmless, const std::string& unsupported = "") {
    std::string key;
    for (std::istringstream keys(harmless); keys >> key;) take(key);
    for (std::istringstream keys(unsupported); keys >> key;) {
      const Json value = take(key);
      const bool off = value.empty() || value == false || value == 0 ||
                       (value.is_object() && value.value("enabled", Json()) == false);
      if (!off) refuse(key, "would change the result, and is not supported. Remove it");
    }
    if (!is_empty()) refuse(json_.begin().key(), "is not a key that headrace knows. Correct it, or remove it");
  }

 private:
  static std::string shown(const Json& value) {
    return in_quotes(value.is_string() ? value.get<std::string>() : value.dump());
  }

  Json json_;
  std::string prefix_;
};

}  // namespace headrace

// The names of transformers' and diffusers' files, and of tensors. Pure functions.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace {

struct WeightsName {
  enum Role : std::uint8_t { kSingle, kIndex, kOldIndex, kShard };

  std::string stem;  // Up to the first dot, less a shard's number.
  std::string variant;
  Role role = kSingle;
  bool is_pickle = false;

  bool is_index() const { return role == kIndex || role == kOldIndex; }
};

// Empty for hidden files, and for those that are not named as weights.
std::optional<WeightsName> parse_weights_name(std::string_view name);

bool is_standard_stem(std::string_view stem);

std::string single_name(std::string_view stem, std::string_view variant);
std::string index_name(std::string_view stem, std::string_view variant);
std::string old_index_name(std::string_view stem, std::string_view variant);
// `number` counts from 1.
std::string shard_name(std::string_view stem, std::string_view variant, std::size_t number, std::size_t count);

// The part of a tensor's name after its last dot.
inline std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

}  // namespace headrace

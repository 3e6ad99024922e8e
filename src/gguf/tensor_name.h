// The parts of a tensor's name in a GGUF file.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace headrace::gguf {

// "blk.3.ffn_up.5.weight" has the module "blk.#.ffn_up", the block "3", the expert 5 and the leaf ".weight".
struct TensorName {
  explicit TensorName(std::string_view name);

  // `pattern`, with this block's number for its "#" and this expert's for its "*".
  std::string filled(std::string_view pattern) const;

  std::string module;
  std::string block;
  std::optional<std::int64_t> expert;
  std::string leaf;
};

}  // namespace headrace::gguf

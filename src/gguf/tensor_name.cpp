#include "gguf/tensor_name.h"

#include <algorithm>
#include <charconv>

namespace headrace::gguf {

TensorName::TensorName(std::string_view name) {
  for (std::size_t start = 0, end = 0; start < name.size(); start = end + 1) {
    end = std::min(name.find('.', start), name.size());
    const std::string_view part = name.substr(start, end - start);
    std::uint32_t number = 0;
    std::from_chars(part.data(), part.data() + part.size(), number);
    const bool is_number = part == std::to_string(number);
    if (end == name.size() && (part == "weight" || part == "bias")) {
      leaf = "." + std::string(part);
    } else if (is_number && !block.empty() && !expert) {
      expert = number;
    } else {
      if (is_number && block.empty()) block = part;
      module.append(module.empty() ? "" : ".").append(is_number ? "#" : part);
    }
  }
}

std::string TensorName::filled(std::string_view pattern) const {
  std::string name(pattern);
  if (const std::size_t at = name.find('#'); at != std::string::npos) name.replace(at, 1, block);
  if (const std::size_t at = name.find('*'); at != std::string::npos && expert) {
    name.replace(at, 1, std::to_string(*expert));
  }
  return name;
}

}  // namespace headrace::gguf

// A GGUF file's metadata, by type. Asking for a value that is missing or makes no sense throws CheckpointError.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "headrace/internal/gguf.h"

namespace headrace::gguf {

// A key that starts with a dot is one of the architecture's: ".block_count" is "llama.block_count" in a Llama file.
class Metadata {
 public:
  explicit Metadata(const Checkpoint& checkpoint);

  // Null if there is no such key.
  const GgufValue* find(std::string_view key) const;
  // An array whose elements are all the same, as one for each block may be, counts as that number.
  std::optional<std::int64_t> integer(std::string_view key) const;
  // It is positive.
  std::int64_t count(std::string_view key, std::optional<std::int64_t> otherwise = std::nullopt) const;
  // It is finite and not negative.
  std::optional<double> number(std::string_view key) const;
  // Files write zero for a number that does not apply, so that too gives none.
  std::optional<double> positive(std::string_view key) const;
  std::optional<bool> flag(std::string_view key) const;
  std::string text(std::string_view key, std::string_view otherwise = {}) const;

  const std::string& architecture() const { return architecture_; }

  [[noreturn]] void refuse_value(std::string_view key) const;
  // For a file that contradicts itself, and for a sound one that needs something which is not done here.
  [[noreturn]] void refuse_as_broken(std::string_view cause) const;
  [[noreturn]] void refuse_as_unsupported(std::string_view cause) const;

 private:
  std::string full_key(std::string_view key) const;

  const GgufMetadata& entries_;
  std::string label_;
  std::string architecture_;
};

}  // namespace headrace::gguf

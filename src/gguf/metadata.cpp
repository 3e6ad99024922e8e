#include "gguf/metadata.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/gguf_header.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace::gguf {
namespace {

const GgufMetadata& entries_of(const Checkpoint& checkpoint) {
  if (const GgufMetadata* const entries = gguf_metadata(checkpoint)) return *entries;
  throw ArgumentError(fmt::format("{} is not a GGUF file. Pass one.", printable(checkpoint.path().string())));
}

}  // namespace

Metadata::Metadata(const Checkpoint& checkpoint)
    : entries_(entries_of(checkpoint)), label_(printable(checkpoint.path().string())) {
  architecture_ = text("general.architecture");
}

std::string Metadata::full_key(std::string_view key) const {
  return (key.starts_with('.') ? architecture_ : "") + std::string(key);
}

const GgufValue* Metadata::find(std::string_view key) const {
  const auto entry = entries_.find(full_key(key));
  return entry == entries_.end() ? nullptr : &entry->second;
}

std::optional<std::int64_t> Metadata::integer(std::string_view key) const {
  const GgufValue* const value = find(key);
  if (value == nullptr) return std::nullopt;
  if (const auto* const one = std::get_if<std::int64_t>(value)) return *one;
  const auto* const many = std::get_if<std::vector<std::int64_t>>(value);
  if (many == nullptr || many->empty()) refuse_value(key);
  if (std::ranges::count(*many, many->front()) == std::ssize(*many)) return many->front();
  refuse_as_unsupported(fmt::format("its blocks differ in {}", in_quotes(full_key(key))));
}

std::int64_t Metadata::count(std::string_view key, std::optional<std::int64_t> otherwise) const {
  const std::int64_t value = integer(key).value_or(otherwise.value_or(0));
  if (value <= 0 || value > std::int64_t{1} << 32) refuse_value(key);
  return value;
}

std::optional<double> Metadata::number(std::string_view key) const {
  const GgufValue* const value = find(key);
  if (value == nullptr) return std::nullopt;
  const auto* const real = std::get_if<double>(value);
  const double result = real != nullptr ? *real : static_cast<double>(integer(key).value_or(0));
  if (!std::isfinite(result) || result < 0) refuse_value(key);
  return result;
}

std::optional<double> Metadata::positive(std::string_view key) const {
  const std::optional<double> value = number(key);
  return value == 0 ? std::nullopt : value;
}

std::optional<bool> Metadata::flag(std::string_view key) const {
  const GgufValue* const value = find(key);
  if (value == nullptr) return std::nullopt;
  const auto* const truth = std::get_if<bool>(value);
  return truth != nullptr ? *truth : integer(key) != 0;
}

std::string Metadata::text(std::string_view key, std::string_view otherwise) const {
  const GgufValue* const value = find(key);
  if (value == nullptr) return std::string(otherwise);
  if (const auto* const found = std::get_if<std::string>(value)) return *found;
  refuse_value(key);
}

void Metadata::refuse_value(std::string_view key) const {
  const GgufValue* const value = find(key);
  refuse_as_broken(fmt::format("its {} {}", in_quotes(full_key(key)),
                               value != nullptr ? "cannot be " + in_quotes(summary_of(*value)) : "is missing"));
}

void Metadata::refuse_as_broken(std::string_view cause) const {
  throw CheckpointError(fmt::format(
      "{} describes no model that can be built: {}. Download it again, or convert the model again.", label_, cause));
}

void Metadata::refuse_as_unsupported(std::string_view cause) const {
  throw CheckpointError(fmt::format(
      "{} is a model that headrace cannot build from a GGUF file: {}. Download the model's safetensors files instead.",
      label_, cause));
}

}  // namespace headrace::gguf

#include "checkpoint/model_config.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "base/unicode.h"
#include "checkpoint/json.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::string_view kSpace = " \t\r\n";
const std::string kWeightsKey = "transformers_weights";

// The position after the string whose opening quote is at `start`.
std::size_t end_of_string(std::string_view text, std::size_t start) {
  std::size_t at = start + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return std::min(at + 1, text.size());
}

// Python writes these words, which JSON lacks, and Mamba's configurations have them.
std::string with_null_for_non_finite(std::string_view text) {
  std::string result;
  for (std::size_t at = 0; at < text.size();) {
    std::string_view piece = text.substr(at, text[at] == '"' ? end_of_string(text, at) - at : 1);
    bool is_non_finite = false;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!text.substr(at).starts_with(word)) continue;
      piece = word;
      is_non_finite = true;
    }
    result += is_non_finite ? "null" : piece;
    at += piece.size();
  }
  return result;
}

std::string weights_name_in(const Json& config) {
  const auto entry = config.find(kWeightsKey);
  return entry != config.end() && entry->is_string() ? entry->get<std::string>() : "";
}

// The position after the value that begins at `start`, in valid JSON.
std::size_t end_of_value(std::string_view text, std::size_t start) {
  if (text[start] == '"') return end_of_string(text, start);
  if (text[start] != '{' && text[start] != '[') return text.find_first_of(",} \t\r\n", start);
  std::size_t at = start;
  for (int depth = 0; at == start || depth > 0; at = text[at] == '"' ? end_of_string(text, at) : at + 1) {
    depth += text[at] == '{' || text[at] == '[' ? 1 : text[at] == '}' || text[at] == ']' ? -1 : 0;
  }
  return at;
}

}  // namespace

Json parse_json_object(std::string_view text) {
  const auto is_shallow = [](int depth, Json::parse_event_t, Json&) { return depth <= int{kDeepestNesting}; };
  Json value = Json::parse(with_null_for_non_finite(without_byte_order_mark(text)), is_shallow, false);
  return value.is_object() ? std::move(value) : Json();
}

std::string read_json_text(const fs::path& path, const FileSystem& file_system) {
  try {
    if (file_system.kind(path) != FileKind::kFile) return {};
    const auto file = file_system.open(path);
    return file->size_bytes() <= kLargestJsonBytes ? file->read_all() : "";
  } catch (const CheckpointError&) {
    return {};
  }
}

Json read_json_object(const fs::path& path, const FileSystem& file_system) {
  return parse_json_object(read_json_text(path, file_system));
}

const Json& member(const Json& object, std::string_view key) {
  static const Json absent;
  const auto found = object.find(std::string(key));
  return found == object.end() ? absent : *found;
}

bool is_set(const Json& value) {
  return value.is_string() ? !value.get<std::string>().empty() : !value.empty() && value != false && value != 0;
}

std::string without_entries(std::string_view text, const EntryTest& is_unwanted) {
  if (parse_json_object(text).is_null()) return std::string(text);
  std::string kept;
  int depth = 0;
  for (std::size_t at = 0; at < text.size();) {
    if (text[at] != '"') {
      depth += text[at] == '{' ? 1 : text[at] == '}' ? -1 : 0;
      // The parser has read nothing beyond the object.
      if (depth == 0 && text[at] == '}') return kept.append(text.substr(at));
      kept += text[at++];
      continue;
    }
    const std::size_t start = std::exchange(at, end_of_string(text, at));
    const std::size_t colon = text.find_first_not_of(kSpace, at);
    if (text[colon] == ':' && depth <= int{kDeepestNesting}) {
      const std::size_t value = text.find_first_not_of(kSpace, colon + 1), end = end_of_value(text, value);
      if (is_unwanted(depth, text.substr(start + 1, at - start - 2), text.substr(value, end - value))) {
        // One of the commas around the entry goes with it.
        const std::size_t before = kept.find_last_not_of(kSpace), after = text.find_first_not_of(kSpace, end);
        const bool follows_comma = kept[before] == ',';
        kept.resize(follows_comma ? before : before + 1);
        at = !follows_comma && text[after] == ',' ? after + 1 : end;
        continue;
      }
    }
    kept += text.substr(start, at - start);
  }
  return kept;
}

std::optional<fs::path> weights_named_by_config(const fs::path& folder, const FileSystem& file_system) {
  const std::string name = weights_name_in(read_json_object(folder / kConfigName, file_system));
  if (name.empty()) return std::nullopt;
  const fs::path inside = fs::path(name).lexically_normal();
  if (inside.is_absolute() || *inside.begin() == ".." || name.find('\0') != std::string_view::npos) {
    throw CheckpointError(
        fmt::format("{} gives {} as '{}', which lies outside its folder. Correct or remove the entry.",
                    printable((folder / kConfigName).string()), in_quotes(name), kWeightsKey));
  }
  return folder / inside;
}

SaveOptions without_named_weights(const fs::path& folder, SaveOptions options) {
  if (options.stem != kTransformersStem) return options;
  const FileSystem& file_system = options.file_system ? *options.file_system : local_file_system();
  const auto given = options.companions.find(kConfigName);
  const std::string text =
      given == options.companions.end() ? read_json_text(folder / kConfigName, file_system) : given->second;
  const std::string name = weights_name_in(parse_json_object(text));
  // Beside a variant, the named file is still the default weights.
  if (name.empty() || (!options.variant.empty() && file_system.kind(folder / name) == FileKind::kFile)) return options;
  options.companions[kConfigName] = without_entries(
      without_byte_order_mark(text),
      [](int depth, std::string_view key, std::string_view) { return depth == 1 && key == kWeightsKey; });
  return options;
}

}  // namespace headrace

// The places where a checkpoint says that it is quantized: JSON files, and the metadata of its headers.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/ascii.h"
#include "checkpoint/model_config.h"
#include "headrace/internal/quantization.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// A key or a file, and the method that it stands for unless its contents name another.
struct Place {
  std::string_view name;
  std::string_view method;
};

constexpr Place kConfigKeys[] = {{"quantization_config", ""}, {"compression_config", "compressed-tensors"},
                                 {"quantize_config", "gptq"}, {"quant_config", ""},
                                 {"quantization", "mlx"},     {"quantization_bit", ""}};

// Each of these files is one declaration as a whole.
constexpr Place kFiles[] = {{"quantize_config.json", "gptq"},    {"quantization_config.json", ""},
                            {"quant_config.json", "awq"},        {"hf_quant_config.json", "modelopt"},
                            {"quantization_map.json", "quanto"}, {"quanto_qmap.json", "quanto"}};

constexpr Place kMetadataKeys[] = {{"_quantization_metadata", "ComfyUI"},
                                   {"quantization_config", ""},
                                   {"quantization_map_base64", "quanto"},
                                   {"quantization_level", "mlx"}};

// Codecs use the same keys for their vector quantizers, which have none of these settings.
constexpr std::string_view kSettings[] = {"quant_method",    "quant_algo",    "bits",         "w_bit",
                                          "group_size",      "config_groups", "load_in_4bit", "load_in_8bit",
                                          "sparsity_config", "qformat_weight"};

std::string method_of(const Json& settings, std::string_view otherwise) {
  if (is_set(member(settings, "load_in_4bit")) || is_set(member(settings, "load_in_8bit"))) return "bitsandbytes";
  if (const Json& method = member(settings, "quant_method"); method.is_string()) return method.get<std::string>();
  if (is_set(member(settings, "quant_algo"))) return "modelopt";
  if (is_set(member(settings, "config_groups"))) return "compressed-tensors";
  // GPTQModel's file serves all its methods.
  const Json& method = member(settings, "method");
  return method.is_string() && otherwise == "gptq" ? method.get<std::string>() : std::string(otherwise);
}

bool is_declaration(const Place& key, const Json& value, bool is_outermost) {
  if (key.name == "quantization_bit") return value.is_number() && is_set(value);
  if (key.name == "quantization_config" && is_outermost) return is_set(value);
  return std::ranges::any_of(kSettings, [&](std::string_view name) { return is_set(member(value, name)); });
}

// A binding declaration anywhere comes before any other.
void search(const Json& object, const std::string& path, std::optional<Quantization>& found) {
  for (const Place& key : kConfigKeys) {
    const Json& value = member(object, key.name);
    const bool is_binding = key.name == "quantization_config";
    if (!is_declaration(key, value, path.empty())) continue;
    if (found && (found->is_binding || !is_binding)) continue;
    found = {.method = method_of(value, key.method),
             .declared_by = fmt::format("{} in {}", in_quotes(path + std::string(key.name)), kConfigName),
             .is_binding = is_binding,
             .settings = value.dump()};
  }
  for (const auto& item : object.items()) {
    if (item.value().is_structured()) search(item.value(), path + item.key() + ".", found);
  }
}

// ModelOpt writes its file even when it has quantized nothing but the attention cache.
bool leaves_weights_alone(const Json& file) {
  const Json& settings = member(file, "quantization");
  return settings.contains("quant_algo") && !is_set(member(settings, "quant_algo"));
}

bool says_nothing(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  return word.empty() || word == "none" || word == "null" || word == "{}";
}

bool is_among(std::string_view name, std::span<const Place> places) {
  return std::ranges::find(places, name, &Place::name) != places.end();
}

}  // namespace

std::optional<Quantization> declared_in_folder(const fs::path& folder,
                                               const std::map<std::string, fs::path>& replaced) {
  std::string malformed;
  const auto read = [&](const std::string& name) {
    const std::string text =
        read_json_text(replaced.contains(name) ? replaced.at(name) : folder / name, local_file_system());
    Json object = parse_json_object(text);
    const bool may_declare = name == kConfigName ? text.find("quant") != std::string::npos : !says_nothing(text);
    if (object.is_null() && may_declare) malformed = name;
    return object;
  };
  const Json config = read(kConfigName);
  std::optional<Quantization> found;
  search(config, "", found);
  if (found && found->method == "gptq") {
    // Some tools say how the zeros are stored only in this file.
    Json settings = read("quantize_config.json");
    if (const Json own = parse_json_object(found->settings); settings.is_object() && own.is_object()) {
      settings.update(own);
      found->settings = settings.dump();
    }
  }
  for (const Place& place : kFiles) {
    if (found) break;
    const Json file = read(std::string(place.name));
    if (file.empty() || leaves_weights_alone(file)) continue;
    found = {.method = method_of(file, place.method), .declared_by = std::string(place.name), .settings = file.dump()};
  }
  if (!malformed.empty()) return Quantization{.declared_by = malformed, .is_malformed = true};
  if (const Json& type = member(config, "model_type"); found && type.is_string())
    found->model_type = type.get<std::string>();
  return found;
}

std::optional<Quantization> declared_for(const Checkpoint& checkpoint) {
  const fs::path folder = fs::absolute(checkpoint.path()).parent_path();
  if (auto found = declared_in_folder(folder, pending_companions(checkpoint))) return found;
  for (const Place& key : kMetadataKeys) {
    const auto entry = checkpoint.metadata().find(std::string(key.name));
    if (entry == checkpoint.metadata().end() || says_nothing(entry->second)) continue;
    const Json settings = parse_json_object(entry->second);
    return Quantization{.method = method_of(settings, key.method),
                        .declared_by = fmt::format("{} in the header's metadata", in_quotes(key.name)),
                        .settings = settings.dump()};
  }
  return std::nullopt;
}

std::optional<std::string> redeclaring_companion(const fs::path& folder,
                                                 const std::map<std::string, std::string>& companions,
                                                 const FileSystem& files) {
  const auto settings_in = [](const Json& config) {
    std::optional<Quantization> found;
    search(config, "", found);
    return found ? found->settings : std::string();
  };
  for (const auto& [name, text] : companions) {
    if (name != kConfigName && !is_declaration_file(name)) continue;
    const Json old = read_json_object(folder / name, files), own = parse_json_object(text);
    if (name == kConfigName ? settings_in(old) != settings_in(own) : old != own) return name;
  }
  return std::nullopt;
}

bool is_declaration_file(std::string_view name) { return is_among(name, kFiles); }

bool is_declaration_key(std::string_view key) { return is_among(key, kMetadataKeys); }

std::string without_quantization(std::string_view config) {
  return without_entries(config, [](int depth, std::string_view name, std::string_view value) {
    const Place* const key = std::ranges::find(kConfigKeys, name, &Place::name);
    if (key == std::end(kConfigKeys)) return false;
    return is_declaration(*key, member(parse_json_object(fmt::format(R"({{"": {}}})", value)), ""), depth == 1);
  });
}

}  // namespace headrace

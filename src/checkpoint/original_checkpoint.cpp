#include "headrace/internal/original_checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/unicode.h"
#include "checkpoint/model_config.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/quantization.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

std::optional<DType> dtype_in(const Json& config) {
  for (const char* const key : {"dtype", "torch_dtype"}) {
    for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
      if (config.contains(key) && config[key] == std::string(dtype_name(dtype))) return dtype;
    }
  }
  return config.contains("text_config") ? dtype_in(config["text_config"]) : std::nullopt;
}

}  // namespace

std::map<std::string, std::string> declaring_files(const fs::path& folder,
                                                   const std::map<std::string, fs::path>& replaced) {
  const FileSystem& files = local_file_system();
  std::map<std::string, std::string> texts;
  if (files.kind(folder) != FileKind::kFolder) return texts;
  for (const std::string& name : files.list(folder)) {
    if (name != kConfigName && !is_declaration_file(name)) continue;
    const fs::path path = replaced.contains(name) ? replaced.at(name) : folder / name;
    if (read_json_object(path, files).is_null()) continue;
    std::string text = without_byte_order_mark(files.open(path)->read_all());
    if (name != kConfigName || without_quantization(text) != text) texts[name] = std::move(text);
  }
  return texts;
}

void remove_declaring_files(const fs::path& folder, const std::map<std::string, std::string>& companions) {
  FileSystem& files = local_file_system();
  for (const std::string& name : files.list(folder)) {
    if (!is_declaration_file(name) || companions.contains(name)) continue;
    files.remove(folder / name);
    files.sync_folder(folder);
  }
}

std::map<std::string, std::string> undeclared(const fs::path& folder, std::map<std::string, std::string> companions,
                                              std::string_view variant) {
  const std::map<std::string, std::string> declaring = declaring_files(folder);
  if (!declaring.empty() && !variant.empty()) {
    throw CheckpointError(
        fmt::format("{} holds a quantized checkpoint, whose {} would not describe the new variant. Use another folder.",
                    printable(folder.string()), declaring.begin()->first));
  }
  if (const auto config = declaring.find(kConfigName); config != declaring.end()) companions.insert(*config);
  if (const auto config = companions.find(kConfigName); config != companions.end()) {
    config->second = without_quantization(config->second);
  }
  return companions;
}

std::optional<DType> configured_dtype(const fs::path& folder, const std::map<std::string, fs::path>& replaced) {
  const fs::path path = replaced.contains(kConfigName) ? replaced.at(kConfigName) : folder / kConfigName;
  return dtype_in(read_json_object(path, local_file_system()));
}

DType original_dtype(std::optional<DType> configured, std::optional<DType> shown,
                     std::span<const std::pair<StorageFormat, Shape>> tensors) {
  if (configured || shown) return configured ? *configured : *shown;
  std::map<DType, std::int64_t> counts{{DType::kBF16, 0}};
  for (const auto& [format, shape] : tensors) {
    if (is_plain(format) && is_floating(format.dtype) && element_bits(format.dtype) > 8) {
      counts[format.dtype] += element_count(shape);
    }
  }
  return std::ranges::max_element(counts, {}, [](const auto& each) { return each.second; })->first;
}

std::vector<StorageFormat> formats_in_original_dtype(std::span<const TensorToSave> tensors,
                                                     std::optional<DType> storage_dtype, DType original) {
  std::vector<StorageFormat> formats = saved_formats(tensors, storage_dtype);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorToSave& tensor = tensors[i];
    const DType dtype = formats[i].dtype;
    if (!is_plain(formats[i]) || !is_floating(dtype) || dtype == storage_dtype) continue;
    const bool was_encoded = tensor.was_widened || (tensor.stored && !is_plain(*tensor.stored));
    const bool is_unchanged = tensor.rests_in_file && !was_encoded;
    if (is_unchanged && !storage_dtype) formats[i] = tensor.stored.value_or(formats[i]);
    if (is_unchanged || tensor.sensitivity == Sensitivity::kKeepWide) continue;
    if (element_bits(dtype) >= element_bits(original) || (was_encoded && !storage_dtype)) formats[i] = {original};
  }
  return formats;
}

}  // namespace headrace

// A checkpoint passes through a small store into the writer.
#include <algorithm>

#include "base/arithmetic.h"
#include "checkpoint/naming.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/weight_store.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kBudgetBytes = 64 * kMiB;
constexpr std::uint64_t kLargestCompanionBytes = 64 * kMiB;

// transformers loads in the dtype that the configuration names.
std::string with_dtype(std::string config, DType dtype) {
  for (const std::string_view key : {"\"dtype\"", "\"torch_dtype\""}) {
    for (std::size_t at = 0; (at = config.find(key, at)) != std::string::npos;) {
      at += key.size();
      const std::size_t open = config.find_first_not_of(" \t\r\n:", at);
      const std::size_t close = open == std::string::npos ? open : config.find('"', open + 1);
      if (close == std::string::npos || config[open] != '"') continue;
      const std::string old = config.substr(open + 1, close - open - 1);
      if (old.starts_with("float") || old == "bfloat16") config.replace(open + 1, old.size(), dtype_name(dtype));
    }
  }
  return config;
}

bool goes_with_a_model(const std::string& name) {
  const auto starts = [&](std::string_view start) { return name.starts_with(start); };
  const std::string_view starts_of_names[] = {"tokenizer",    "vocab",         "merges", "special_tokens",
                                              "added_tokens", "chat_template", "spiece", "sentencepiece",
                                              "modeling_",    "configuration_"};
  return !name.starts_with('.') && !parse_weights_name(name) &&
         (name.ends_with("config.json") || std::ranges::any_of(starts_of_names, starts));
}

std::map<std::string, std::string> companions_of(const Checkpoint& source, const fs::path& folder,
                                                 const ConvertOptions& options) {
  const FileSystem& files = local_file_system();
  const fs::path home = fs::absolute(source.path()).parent_path();
  std::map<std::string, fs::path> paths = pending_companions(source);
  for (const std::string& name : files.list(home)) paths.try_emplace(name, home / name);
  std::map<std::string, std::string> companions;
  for (const auto& [name, path] : paths) {
    if (!goes_with_a_model(name) || files.kind(path) != FileKind::kFile) continue;
    // Only the configuration is the replaced checkpoint's own.
    const bool is_config = name == "config.json" || name == "generation_config.json";
    if (!is_config && files.kind(folder / name) != FileKind::kMissing) continue;
    const auto file = files.open(path);
    if (file->size_bytes() <= kLargestCompanionBytes) companions[name] = file->read_all();
  }
  const auto config = companions.find("config.json");
  if (config != companions.end() && options.variant.empty() && options.storage_dtype &&
      element_bits(*options.storage_dtype) > 8) {
    config->second = with_dtype(std::move(config->second), *options.storage_dtype);
  }
  return companions;
}

// Where neither side has scales, rows mean nothing, and a huge one must not set the budget.
WeightLayout layout_for_reading(const TensorInfo& tensor, StorageFormat target) {
  if (target == tensor.format) return {tensor.name, {static_cast<std::int64_t>(tensor.bytes)}, {DType::kU8}};
  if (target.scaled || tensor.format.scaled) return {tensor.name, tensor.shape, tensor.format};
  return {tensor.name, {element_count(tensor.shape)}, tensor.format};
}

}  // namespace

SaveResult convert_checkpoint(const Checkpoint& source, const fs::path& folder, const ConvertOptions& options) {
  WeightStore store({kBudgetBytes, IoMode::kDirect});
  std::vector<OutgoingTensor> tensors;
  const std::vector<WeightLayout> layouts = guess_layouts(source.tensors(), options.storage_dtype, DType::kF32);
  for (const TensorInfo& tensor : source.tensors()) {
    const bool keep_wide = std::ranges::any_of(options.keep_wide, [&](const std::string& part) {
      return ("." + tensor.name + ".").find("." + part + ".") != std::string::npos;
    });
    const StorageFormat format = keep_wide ? tensor.format : layouts[tensors.size()].format;
    const Weight weight = store.add(layout_for_reading(tensor, format), {extent_of(tensor)});
    const StorageFormat wanted = format == tensor.format ? weight.layout().format : format;
    tensors.push_back({tensor.name, format, tensor.shape, [weight, wanted]() -> ByteWriter {
                         return [&weight, wanted](std::uint64_t offset, std::span<std::byte> destination) {
                           return weight.read_as(wanted, offset, destination, {});
                         };
                       }});
  }
  SaveOptions saving{options.max_shard_bytes, options.variant};
  if (source.path().filename().string().starts_with(kDiffusersStem)) saving.stem = kDiffusersStem;
  saving.metadata = source.metadata();
  saving.ties = source.ties();
  saving.companions = companions_of(source, folder, options);
  saving.progress = options.progress;
  return save_checkpoint(folder, tensors, saving);
}

}  // namespace headrace

#include "headrace/checkpoint_writer.h"

#include <fmt/format.h>

#include <unordered_set>

#include "checkpoint/header.h"
#include "checkpoint/naming.h"
#include "checkpoint/replacement.h"
#include "checkpoint/shard_file.h"
#include "headrace/error.h"
#include "headrace/internal/encoding.h"
#include "headrace/internal/paths.h"
#include "headrace/text.h"

namespace headrace {
namespace {

bool is_bare_name(std::string_view name) { return name.find('/') == std::string_view::npos && printable(name) == name; }

void check_names(const std::filesystem::path& folder, const SaveOptions& options) {
  if (folder.empty()) throw ArgumentError("The folder to save into has an empty name. Use '.' for the current one.");
  for (const std::string& name :
       {single_name(options.stem, options.variant), index_name(options.stem, options.variant)}) {
    const auto parsed = parse_weights_name(name);
    if (is_bare_name(name) && parsed && parsed->stem == options.stem && parsed->variant == options.variant) continue;
    throw ArgumentError(
        fmt::format("The variant {} cannot be part of a checkpoint's file name, as in {}. Use a plain "
                    "word, such as 'fp16'.",
                    in_quotes(options.variant), in_quotes(name)));
  }
  for (const auto& [name, contents] : options.companions) {
    if (is_bare_name(name) && !name.empty() && !name.starts_with('.') && !parse_weights_name(name)) continue;
    throw ArgumentError(fmt::format("{} cannot be saved beside a checkpoint. Use a plain file name.", in_quotes(name)));
  }
}

// Returns their bytes.
std::uint64_t check_tensors(std::span<const OutgoingTensor> tensors, const std::map<std::string, std::string>& ties) {
  std::unordered_set<std::string_view> names{kMetadataKey};
  std::uint64_t total_bytes = 0;
  for (const OutgoingTensor& tensor : tensors) {
    if (!names.insert(tensor.name).second || ties.contains(tensor.name)) {
      throw ArgumentError(
          fmt::format("The name {} is reserved or used twice. Rename the tensor.", in_quotes(tensor.name)));
    }
    const auto bytes = tensor_bytes(tensor.format, tensor.shape);
    if (!bytes) {
      throw ArgumentError(fmt::format("{} cannot be stored as {} of shape {}. Reshape or convert it.",
                                      in_quotes(tensor.name), encoding_of(tensor.format).name,
                                      format_shape(tensor.shape)));
    }
    total_bytes += *bytes;
  }
  for (const auto& [alias, name] : ties) {
    if (names.contains(name)) continue;
    throw ArgumentError(
        fmt::format("{} is tied to {}, which is not saved. Save it too.", in_quotes(alias), in_quotes(name)));
  }
  return total_bytes;
}

}  // namespace

SaveResult save_checkpoint(const std::filesystem::path& folder, std::span<const OutgoingTensor> tensors,
                           const SaveOptions& options) {
  check_names(folder, options);
  const std::uint64_t total_bytes = check_tensors(tensors, options.ties);
  std::map<std::string, std::string> metadata = options.metadata;
  metadata.try_emplace("format", "pt");
  metadata.erase(kCompanionsKey);
  encode_ties(options.ties, metadata);

  Replacement replacement(expand_home(folder), options);
  replacement.stage_companions(metadata);
  ShardWriter writer(tensors, options.progress);
  for (const Shard& shard : split_into_shards(tensors, options.max_shard_bytes)) {
    std::vector<std::string> names;
    for (const OutgoingTensor* tensor : shard) names.push_back(tensor->name);
    writer.write(shard, metadata, *replacement.stage_shard(std::move(names)));
  }
  return {replacement.commit(total_bytes), writer.clamped()};
}

}  // namespace headrace

#include "model_files.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <set>

#include "headrace/checkpoint_files.h"
#include "headrace/error.h"
#include "headrace/internal/gguf.h"
#include "headrace/internal/paths.h"
#include "headrace/internal/side_files.h"
#include "headrace/text.h"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> files_below(const fs::path& folder) {
  std::vector<fs::path> paths;
  for (const auto& entry : fs::recursive_directory_iterator(folder, fs::directory_options::skip_permission_denied)) {
    if (entry.is_regular_file()) paths.push_back(entry.path());
  }
  std::ranges::sort(paths);
  return paths;
}

bool has_checkpoint(const fs::path& path, const OpenOptions& options) {
  try {
    find_checkpoint(path, options);
    return true;
  } catch (const CheckpointError&) {
    return false;
  }
}

// The engine lists the GGUF files of a folder. A repository often keeps its larger ones in folders of their own.
void refuse_if_there_is_gguf(const fs::path& folder, const std::string& cause) {
  std::vector<std::string> names;
  for (const fs::path& path : files_below(folder)) {
    const std::string name = path.lexically_relative(folder).string();
    const bool is_later_part = name.find("-of-0") != std::string::npos && name.find("-00001-of-") == std::string::npos;
    if (path.extension() == ".gguf" && !is_later_part) names.push_back(printable(name));
  }
  if (names.empty()) return;
  throw CheckpointError(fmt::format("{} {}. Choose one of these with --gguf-file: {}.", in_quotes(folder.string()),
                                    cause, fmt::join(names, ", ")));
}

}  // namespace

void ModelArguments::add_to(CLI::App& command, const std::string& positional) {
  command.add_option(positional, name, "A Hub name, a folder, a pipeline, an index, or a safetensors or GGUF file")
      ->required()
      ->type_name("");
  command.add_option("--gguf-file", gguf_file, "The GGUF file in that repository or folder")->type_name("F");
  command.add_option("--revision", revision, "The Hub branch, tag or commit")->type_name("R");
}

ModelFiles::ModelFiles(ModelArguments arguments, bool may_lack_variant)
    : arguments_(std::move(arguments)), may_lack_variant_(may_lack_variant) {
  if (is_hub_name(arguments_.name)) hub_.emplace(arguments_.name, arguments_.revision, arguments_.gguf_file);
  open();
}

void ModelFiles::open() {
  const fs::path path = expand_home(arguments_.name);
  const FileSystem& files = local_file_system();
  components_.clear();
  other_files_.clear();
  if (!arguments_.gguf_file.empty()) {
    if (files.kind(path) != FileKind::kFolder) {
      throw ArgumentError(fmt::format("{} is not a folder, so --gguf-file names nothing in it. Leave that out.",
                                      in_quotes(arguments_.name)));
    }
    if (files.kind(path / arguments_.gguf_file) == FileKind::kMissing) {
      refuse_if_there_is_gguf(path, "has no file " + in_quotes(arguments_.gguf_file));
    }
    return components_.push_back({"", open_one(path / arguments_.gguf_file, may_lack_variant_)});
  }
  // A local folder that has a checkpoint beside a pipeline's index stands for that checkpoint.
  if (files.kind(path) == FileKind::kFolder && files.kind(path / kModelIndexName) == FileKind::kFile &&
      (hub_ || !(has_checkpoint(path, {arguments_.variant}) || (may_lack_variant_ && has_checkpoint(path, {}))))) {
    return open_pipeline(path);
  }
  if (hub_ && !has_checkpoint(path, {arguments_.variant, &hub_->file_system()})) {
    refuse_if_there_is_gguf(path, "has its weights in GGUF files");
  }
  components_.push_back({"", open_one(path, may_lack_variant_)});
}

void ModelFiles::open_pipeline(const fs::path& folder) {
  const nlohmann::json index = nlohmann::json::parse(read_json_file(folder / kModelIndexName), nullptr, false);
  if (!index.is_object()) {
    throw CheckpointError(
        fmt::format("{} is not a JSON object. Download it again.", printable((folder / kModelIndexName).string())));
  }
  const auto is_weights = [](const fs::path& path) {
    return std::ranges::any_of(std::array{".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt", ".onnx", ".msgpack"},
                               [&](const char* extension) { return path.extension() == extension; });
  };
  bool has_variant = may_lack_variant_ || arguments_.variant.empty();
  for (const auto& [name, entry] : index.items()) {
    if (!entry.is_array() || entry.size() != 2 || !entry[0].is_string() || name.starts_with('_')) continue;
    if (name.starts_with('.') || name.find('/') != std::string::npos || !fs::is_directory(folder / name)) {
      throw CheckpointError(fmt::format("{} lacks the folder {}, which its {} names. Download it.",
                                        in_quotes(folder.string()), in_quotes(name), kModelIndexName));
    }
    const std::vector<fs::path> paths = files_below(folder / name);
    if (std::ranges::any_of(paths, is_weights)) {
      components_.push_back({name, open_one(folder / name, true)});
      has_variant = has_variant || has_checkpoint(folder / name, {arguments_.variant});
    } else {
      other_files_.insert(other_files_.end(), paths.begin(), paths.end());
    }
  }
  if (components_.empty() || !has_variant) {
    throw CheckpointError(
        fmt::format("No component of the pipeline {} has weights{}. Check the name, or download them.",
                    in_quotes(folder.string()), has_variant ? "" : " of the variant " + in_quotes(arguments_.variant)));
  }
  other_files_.push_back(folder / kModelIndexName);
}

Checkpoint ModelFiles::open_one(const fs::path& path, bool may_lack_variant) {
  OpenOptions options{arguments_.variant, hub_ ? &hub_->file_system() : nullptr};
  if (may_lack_variant && !has_checkpoint(path, options)) options.variant.clear();
  if (hub_) {
    const CheckpointEntry entry = find_checkpoint(path, options);
    if (entry.is_pickle) {
      throw CheckpointError(
          fmt::format("{} has its weights in PyTorch's pickle format, which has no header to fetch. Open it with "
                      "'headrace run' or headrace.load.",
                      in_quotes(path.string())));
    }
    std::vector<fs::path> shards;
    for (const IndexedShard& shard :
         entry.is_index ? read_index(entry.path, options.file_system) : std::vector<IndexedShard>()) {
      shards.push_back(entry.path.parent_path() / shard.file_name);
    }
    hub_->look_ahead(shards);
  }
  return Checkpoint::open(path, options);
}

fs::path ModelFiles::path() const {
  return is_pipeline() ? expand_home(arguments_.name) : components_.front().checkpoint.path();
}

std::vector<fs::path> ModelFiles::needed_files() const {
  std::set<fs::path> paths(other_files_.begin(), other_files_.end());
  for (const auto& [name, checkpoint] : components_) {
    paths.insert(checkpoint.path());
    for (const TensorInfo& tensor : checkpoint.tensors()) paths.insert(tensor.file->path());
    if (gguf_metadata(checkpoint) != nullptr) continue;
    const fs::path folder = checkpoint.path().parent_path();
    for (const fs::path& path : files_below(folder)) {
      if (classify_side_file(path.lexically_relative(folder).string()) != SideFile::kNone) paths.insert(path);
    }
  }
  return {paths.begin(), paths.end()};
}

ModelFiles::Download ModelFiles::download_size() {
  Download size;
  if (!hub_) return size;
  const std::vector<fs::path> paths = needed_files();
  hub_->look_ahead(paths);
  for (const fs::path& path : paths) {
    const std::uint64_t bytes = hub_->size_bytes(path);
    size.bytes += bytes;
    size.lacking_bytes += HubRepository::has(path) ? 0 : bytes;
  }
  return size;
}

void ModelFiles::download() {
  if (!hub_) return;
  hub_->download(needed_files());
  open();
}

}  // namespace headrace::cli

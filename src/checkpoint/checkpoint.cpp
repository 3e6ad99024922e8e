#include "headrace/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "checkpoint/gguf_files.h"
#include "checkpoint/header.h"
#include "checkpoint/model_config.h"
#include "checkpoint/naming.h"
#include "headrace/checkpoint_files.h"
#include "headrace/error.h"
#include "headrace/internal/paths.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

const FileSystem& or_local(const FileSystem* file_system) { return file_system ? *file_system : local_file_system(); }

std::string label_of(const fs::path& path) { return printable(path.string()); }

void refuse_broken_link(FileKind kind, const fs::path& path) {
  if (kind != FileKind::kBrokenLink) return;
  throw CheckpointError(fmt::format(
      "{} is a link whose target is missing. Download it again, or copy its folder with 'cp -L'.", label_of(path)));
}

void read_up_to(const File& file, std::uint64_t end, std::string& start) {
  const std::size_t have = start.size();
  if (end <= have) return;
  start.resize(end);
  file.read(have, std::as_writable_bytes(std::span(start)).subspan(have));
}

// Offsets count from the start of the file.
Header read_header(const std::shared_ptr<const File>& file) {
  // Enough to tell what a file is. Any more would fetch weights from one that is on a network.
  constexpr std::uint64_t kFirstBytes = 256;
  const std::string label = label_of(file->path());
  std::string start;
  read_up_to(*file, std::min(file->size_bytes(), kFirstBytes), start);
  const std::uint64_t length = header_length(start, file->size_bytes(), label);
  const std::uint64_t data_start = kLengthBytes + length;
  read_up_to(*file, data_start, start);
  Header header =
      decode_header(std::string_view(start).substr(kLengthBytes, length), file->size_bytes() - data_start, label);
  for (TensorInfo& tensor : header.tensors) {
    tensor.file = file;
    tensor.offset += data_start;
  }
  return header;
}

std::vector<IndexedShard> read_open_index(const File& file) {
  const std::string label = label_of(file.path());
  if (file.size_bytes() > kLargestJsonBytes) {
    throw CheckpointError(
        fmt::format("{} is not a valid shard index: it has {}, and the limit is {}. Download it again.", label,
                    format_size(file.size_bytes()), format_size(kLargestJsonBytes)));
  }
  const std::string text = file.read_all();
  refuse_impostor(text, label);
  return parse_index_json(text, label);
}

void check_present(const std::vector<IndexedShard>& shards, const fs::path& index, const FileSystem& file_system) {
  std::vector<fs::path> missing;
  for (const IndexedShard& shard : shards) {
    const fs::path path = index.parent_path() / shard.file_name;
    const FileKind kind = file_system.kind(path);
    refuse_broken_link(kind, path);
    if (kind == FileKind::kMissing) missing.push_back(path);
  }
  if (missing.empty()) return;
  throw CheckpointError(fmt::format("{} is missing: {} lists {} shards, and {} of them are there. Download the rest.",
                                    label_of(missing.front()), label_of(index.filename()), shards.size(),
                                    shards.size() - missing.size()));
}

// The index settles a name that several shards hold. A tensor that it leaves out is kept, as transformers keeps it.
Header read_shards(const File& index, const FileSystem& file_system) {
  const std::vector<IndexedShard> shards = read_open_index(index);
  check_present(shards, index.path(), file_system);
  std::unordered_map<std::string_view, const IndexedShard*> homes;
  for (const IndexedShard& shard : shards) {
    for (const std::string& name : shard.tensor_names) homes[name] = &shard;
  }
  Header all;
  std::unordered_set<std::string> unlisted;
  for (const IndexedShard& shard : shards) {
    const fs::path path = index.path().parent_path() / shard.file_name;
    const auto refuse = [&](std::string_view cause) {
      return CheckpointError(
          fmt::format("{} does not match {}: {}. They may be from different saves. Download both again.",
                      label_of(path), label_of(index.path().filename()), cause));
    };
    Header header = read_header(file_system.open(path));
    for (TensorInfo& tensor : header.tensors) {
      if (const auto home = homes.find(tensor.name); home != homes.end()) {
        if (home->second != &shard) continue;
        home->second = nullptr;
      } else if (!unlisted.insert(tensor.name).second) {
        throw refuse(fmt::format("{} is in another shard too, and not in the index", in_quotes(tensor.name)));
      }
      all.tensors.push_back(std::move(tensor));
    }
    for (const std::string& name : shard.tensor_names) {
      if (homes[name] != nullptr) throw refuse(fmt::format("the tensor {} is missing", in_quotes(name)));
    }
    all.metadata.merge(header.metadata);
  }
  return all;
}

// Empty if a save replaced the index meanwhile, since the shards may then be of both checkpoints.
std::optional<Header> read_entry(const CheckpointEntry& entry, const FileSystem& file_system) {
  if (entry.is_pickle) {
    throw CheckpointError(fmt::format(
        "{} is in PyTorch's pickle format, which only torch.load reads. Convert it to safetensors in Python, with "
        "headrace.save_state_dict(headrace.load_state_dict(path), folder).",
        label_of(entry.path)));
  }
  const std::shared_ptr<const File> file = file_system.open(entry.path);
  if (!entry.is_index) return read_header(file);
  try {
    Header header = read_shards(*file, file_system);
    if (!file->is_replaced()) return header;
  } catch (const CheckpointError&) {
    if (!file->is_replaced()) throw;
  }
  return std::nullopt;
}

bool has_pickle_extension(const fs::path& path) {
  const fs::path extension = path.extension();
  return extension == ".bin" || extension == ".pt" || extension == ".pth" || extension == ".ckpt";
}

CheckpointEntry entry_of_file(const fs::path& path, const std::string& variant, const FileSystem& file_system) {
  const std::string name = path.filename().string();
  const auto parsed = parse_weights_name(name);
  if (!variant.empty() && !(parsed && ("." + parsed->variant).ends_with("." + variant))) {
    throw CheckpointError(fmt::format("{} is one file, and not of the variant {}. Pass its folder, or no variant.",
                                      label_of(path), in_quotes(variant)));
  }
  const bool is_index = path.extension() == ".json";
  bool is_pickle = parsed ? parsed->is_pickle : has_pickle_extension(path);
  // An index may have any name, and then only its shards tell their format.
  if (is_index && !parsed) is_pickle = has_pickle_extension(read_open_index(*file_system.open(path))[0].file_name);
  const bool standard = parsed && is_standard_stem(parsed->stem);
  return {path, is_index, is_pickle, standard ? parsed->stem : ""};
}

// accelerate takes a folder's only index, whatever it is called. Weights under a standard name come first.
std::optional<std::string> only_other_index(const std::vector<std::string>& names) {
  std::vector<std::string> indexes;
  for (const std::string& name : names) {
    const auto parsed = parse_weights_name(name);
    if (parsed && (is_standard_stem(parsed->stem) || parsed->stem == "pytorch_model")) return std::nullopt;
    if (name.ends_with(".index.json") && !name.starts_with('.')) indexes.push_back(name);
  }
  return indexes.size() == 1 ? std::optional(indexes[0]) : std::nullopt;
}

CheckpointEntry entry_of_folder(const fs::path& folder, const OpenOptions& options, const FileSystem& file_system) {
  const bool takes_any = options.variant.empty() && options.stem.empty();
  if (const auto named = takes_any ? weights_named_by_config(folder, file_system) : std::nullopt) {
    if (file_system.kind(*named) != FileKind::kMissing) return entry_of_file(*named, "", file_system);
    throw CheckpointError(
        fmt::format("{} is missing, though {} names it as 'transformers_weights'. Download it, or remove that entry.",
                    label_of(*named), kConfigName));
  }
  const std::vector<std::string> names = file_system.list(folder);
  try {
    return choose_checkpoint(folder, names, options);
  } catch (const CheckpointError&) {
    const auto index = takes_any ? only_other_index(names) : std::nullopt;
    if (!index) throw;
    return entry_of_file(folder / *index, "", file_system);
  }
}

}  // namespace

CheckpointEntry find_checkpoint(const fs::path& path, const OpenOptions& options) {
  if (const fs::path expanded = expand_home(path); expanded != path) return find_checkpoint(expanded, options);
  const FileSystem& file_system = or_local(options.file_system);
  const FileKind kind = file_system.kind(path);
  refuse_broken_link(kind, path);
  if (kind == FileKind::kMissing) {
    throw CheckpointError(fmt::format("{} does not exist. Check the path.", in_quotes(path.string())));
  }
  if (kind != FileKind::kFolder) return entry_of_file(path, options.variant, file_system);
  CheckpointEntry entry = entry_of_folder(path, options, file_system);
  refuse_broken_link(file_system.kind(entry.path), entry.path);
  return entry;
}

void check_not_an_impostor(const fs::path& path) {
  const auto file = local_file_system().open(path);
  std::string start;
  read_up_to(*file, std::min<std::uint64_t>(file->size_bytes(), 256), start);
  if (!start.starts_with("PK") && !start.starts_with('\x80')) refuse_impostor(start, label_of(path));
}

std::vector<IndexedShard> read_index(const fs::path& index, FileSystem* file_system) {
  return read_open_index(*or_local(file_system).open(index));
}

struct Checkpoint::Contents {
  fs::path path;
  Header header;
  std::map<std::string, std::string> ties;
  std::optional<GgufMetadata> gguf_metadata;
  std::uint64_t total_bytes = 0;
  // Made on first use: listing a large checkpoint would spend a fifth of its time here.
  mutable std::once_flag indexed;
  mutable std::unordered_map<std::string_view, const TensorInfo*> by_name;
};

Checkpoint Checkpoint::open(const fs::path& path, const OpenOptions& options) {
  constexpr int kAttempts = 8;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const CheckpointEntry entry = find_checkpoint(path, options);
    const auto contents = std::make_shared<Contents>();
    if (is_gguf_file(entry.path, options.file_system)) {
      GgufFiles files = open_gguf(entry.path, or_local(options.file_system));
      contents->path = std::move(files.first_part);
      contents->header = std::move(files.header);
      contents->gguf_metadata = std::move(files.metadata);
    } else if (std::optional<Header> header = read_entry(entry, or_local(options.file_system))) {
      contents->path = entry.path;
      contents->header = std::move(*header);
    } else {
      continue;
    }
    for (const TensorInfo& tensor : contents->header.tensors) contents->total_bytes += tensor.bytes;
    Checkpoint checkpoint(contents);
    // One shard, opened alone, knows of ties to tensors in the others.
    contents->ties = extract_ties(contents->header.metadata, label_of(entry.path));
    std::erase_if(contents->ties,
                  [&](const auto& tie) { return checkpoint.find(tie.first) || !checkpoint.find(tie.second); });
    return checkpoint;
  }
  throw CheckpointError(
      fmt::format("{} keeps changing while it is opened. Try again when it has been saved.", label_of(path)));
}

Checkpoint::Checkpoint(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

struct detail::CheckpointAccess {
  static const auto& contents(const Checkpoint& checkpoint) { return *checkpoint.contents_; }
};

const GgufMetadata* gguf_metadata(const Checkpoint& checkpoint) {
  const std::optional<GgufMetadata>& metadata = detail::CheckpointAccess::contents(checkpoint).gguf_metadata;
  return metadata ? &*metadata : nullptr;
}

const fs::path& Checkpoint::path() const { return contents_->path; }
const std::vector<TensorInfo>& Checkpoint::tensors() const { return contents_->header.tensors; }
const std::map<std::string, std::string>& Checkpoint::metadata() const { return contents_->header.metadata; }
const std::map<std::string, std::string>& Checkpoint::ties() const { return contents_->ties; }
std::uint64_t Checkpoint::total_bytes() const { return contents_->total_bytes; }

const TensorInfo* Checkpoint::find(std::string_view name) const {
  std::call_once(contents_->indexed, [&] {
    for (const TensorInfo& tensor : tensors()) contents_->by_name.emplace(tensor.name, &tensor);
  });
  const auto found = contents_->by_name.find(name);
  return found == contents_->by_name.end() ? nullptr : found->second;
}

}  // namespace headrace

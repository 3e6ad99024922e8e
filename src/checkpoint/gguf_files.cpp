#include "checkpoint/gguf_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "base/arithmetic.h"
#include "base/ascii.h"
#include "checkpoint/gguf_header.h"
#include "checkpoint/naming.h"
#include "headrace/error.h"
#include "headrace/internal/formats.h"
#include "headrace/internal/paths.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// One file of a model.
struct Part {
  Part(const fs::path& path, const FileSystem& file_system)
      : label(printable(path.string())), file(file_system.open(path)) {
    std::string start;
    const auto read_up_to = [&](std::uint64_t bytes) -> std::string_view {
      if (const std::size_t have = start.size(); have < bytes) {
        start.resize(std::min(file->size_bytes(), std::max(bytes, have + std::max(have / 2, 64 * kKiB))));
        file->read(have, std::as_writable_bytes(std::span(start)).subspan(have));
      }
      return start;
    };
    header = parse_gguf_header(read_up_to, file->size_bytes(), label);
    count = std::max<std::int64_t>(1, integer("split.count").value_or(1));
    number = count > 1 ? integer("split.no").value_or(0) + 1 : 1;
  }

  std::optional<std::int64_t> integer(std::string_view key) const {
    const auto entry = header.metadata.find(key);
    if (entry == header.metadata.end()) return std::nullopt;
    const auto* const value = std::get_if<std::int64_t>(&entry->second);
    if (value != nullptr && *value >= 0 && *value <= static_cast<std::int64_t>(kMostGgufTensors)) return *value;
    throw CheckpointError(fmt::format("{} has a broken header: its {} is {}. Download it again.", label, key,
                                      in_quotes(summary_of(entry->second))));
  }

  std::string label;
  std::shared_ptr<const File> file;
  GgufHeader header;
  std::int64_t count = 1;
  std::int64_t number = 1;
};

std::string part_suffix(std::int64_t number, std::int64_t count) {
  return fmt::format("-{:05}-of-{:05}.gguf", number, count);
}

Part sibling_of(const Part& given, std::int64_t number, const FileSystem& file_system) {
  std::string name = given.file->path().string();
  const std::string suffix = part_suffix(given.number, given.count);
  if (!name.ends_with(suffix)) {
    throw CheckpointError(
        fmt::format("{} is part {} of {}, so its name must end in '{}' for the others to be found. Rename it.",
                    given.label, given.number, given.count, suffix));
  }
  name.replace(name.size() - suffix.size(), suffix.size(), part_suffix(number, given.count));
  if (file_system.kind(name) != FileKind::kFile) {
    throw CheckpointError(fmt::format("{} is missing: the model is split into {} files. Download all into one folder.",
                                      printable(name), given.count));
  }
  Part part(name, file_system);
  if (part.number == number && part.count == given.count) return part;
  throw CheckpointError(
      fmt::format("{} says that it is part {} of {}, which is not what its name says. Download it again.", part.label,
                  part.number, part.count));
}

// Such a file's matrices are right only for inputs that were rotated first, so they must not pass for plain weights.
void refuse_rotated(const Part& part) {
  constexpr std::string_view kPrefix = "prism.hadamard.";
  const auto entry = part.header.metadata.lower_bound(kPrefix);
  if (entry == part.header.metadata.end() || !entry->first.starts_with(kPrefix)) return;
  throw CheckpointError(fmt::format(
      "{} holds weights that were rotated by a Hadamard transform, which headrace does not undo. Download another file "
      "of the model.",
      part.label));
}

void add_tensors(Part& part, std::vector<TensorInfo>& tensors) {
  for (GgufTensor& each : part.header.tensors) {
    const StorageFormat format = each.blocks != nullptr ? block_format(each.blocks->type) : StorageFormat{each.dtype};
    tensors.push_back({std::move(each.name), format, std::move(each.shape), part.file, each.offset, each.bytes});
  }
}

void check_parts_belong_together(const Part& first, const std::vector<TensorInfo>& tensors) {
  const auto refuse = [&](std::string_view cause) {
    return CheckpointError(
        fmt::format("The parts of {} do not belong together: {}. Download all of them again.", first.label, cause));
  };
  std::unordered_set<std::string_view> names;
  for (const TensorInfo& tensor : tensors) {
    if (!names.insert(tensor.name).second) throw refuse(fmt::format("two of them hold {}", in_quotes(tensor.name)));
  }
  const std::int64_t expected = first.integer("split.tensors.count").value_or(std::ssize(tensors));
  if (expected != std::ssize(tensors)) {
    throw refuse(fmt::format("they hold {} tensors, and should hold {}", tensors.size(), expected));
  }
}

}  // namespace

bool is_gguf_file(const fs::path& path, FileSystem* file_system) {
  const FileSystem& files = file_system != nullptr ? *file_system : local_file_system();
  const fs::path expanded = expand_home(path);
  if (files.kind(expanded) != FileKind::kFile) return false;
  if (lower_case(path.extension().string()) == ".gguf") return true;
  if (path.extension() == ".json" || parse_weights_name(path.filename().string())) return false;
  // Caches, such as Ollama's, name files by their hashes.
  const std::shared_ptr<const File> file = files.open(expanded);
  std::string start(std::min(file->size_bytes(), kGgufMagic.size()), '\0');
  file->read(0, std::as_writable_bytes(std::span(start)));
  return start == kGgufMagic;
}

GgufFiles open_gguf(const fs::path& path, const FileSystem& file_system) {
  Part first(path, file_system);
  if (first.number != 1) first = sibling_of(first, 1, file_system);
  refuse_rotated(first);
  GgufFiles files{first.file->path()};
  add_tensors(first, files.header.tensors);
  for (std::int64_t number = 2; number <= first.count; ++number) {
    Part part = sibling_of(first, number, file_system);
    add_tensors(part, files.header.tensors);
  }
  if (first.count > 1) check_parts_belong_together(first, files.header.tensors);
  for (const auto& [key, value] : first.header.metadata) files.header.metadata[key] = summary_of(value);
  files.metadata = std::move(first.header.metadata);
  return files;
}

}  // namespace headrace

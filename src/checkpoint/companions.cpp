#include "checkpoint/companions.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/arithmetic.h"
#include "base/unicode.h"
#include "checkpoint/json.h"
#include "checkpoint/replacement.h"
#include "headrace/error.h"
#include "headrace/internal/side_files.h"
#include "headrace/text.h"

namespace headrace {
namespace {

namespace fs = std::filesystem;

// transformers loads in the dtype that the configuration names. The text is edited so that the rest stays as it is.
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

// From each side file's name, relative to the model's folder, to where it lies.
std::map<std::string, fs::path> side_files_of(const Checkpoint& source) {
  const FileSystem& files = local_file_system();
  const fs::path home = fs::absolute(source.path()).parent_path();
  std::map<std::string, fs::path> paths = pending_companions(source);
  for (const std::string& name : files.list(home)) {
    paths.try_emplace(name, home / name);
    if (name != "custom_generate" && name != "additional_chat_templates") continue;
    if (files.kind(home / name) != FileKind::kFolder) continue;
    for (const std::string& inner : files.list(home / name))
      paths.try_emplace(fs::path(name) / inner, home / name / inner);
  }
  std::erase_if(paths, [&](const auto& each) {
    return classify_side_file(each.first) == SideFile::kNone || each.first == source.path().filename() ||
           files.kind(each.second) != FileKind::kFile;
  });
  return paths;
}

bool is_companion(const std::string& name) {
  return classify_side_file(name) == SideFile::kConfiguration || name == kAdapterConfigName;
}

bool have_same_contents(const File& a, const File& b) {
  if (a.size_bytes() != b.size_bytes()) return false;
  std::vector<std::byte> first;
  std::vector<std::byte> second;
  for (std::uint64_t at = 0; at < a.size_bytes() && first == second; at += kMiB) {
    first.resize(std::min(kMiB, a.size_bytes() - at));
    second.resize(first.size());
    a.read(at, first);
    b.read(at, second);
  }
  return first == second;
}

}  // namespace

std::map<std::string, std::string> companions_of(const Checkpoint& source, const ConvertOptions& options) {
  std::map<std::string, std::string> companions;
  for (const auto& [name, path] : side_files_of(source)) {
    if (!is_companion(name)) continue;
    const auto file = local_file_system().open(path);
    if (file->size_bytes() > kLargestJsonBytes) {
      throw CheckpointError(fmt::format("{} has {}, which is far too much for a configuration. Download it again.",
                                        printable(path.string()), format_size(file->size_bytes())));
    }
    companions[name] = without_byte_order_mark(file->read_all());
  }
  return with_converted_dtype(std::move(companions), options);
}

std::map<std::string, std::string> with_converted_dtype(std::map<std::string, std::string> companions,
                                                        const ConvertOptions& options) {
  const auto config = companions.find("config.json");
  if (config != companions.end() && options.variant.empty() && options.storage_dtype &&
      element_bits(*options.storage_dtype) > 8) {
    config->second = with_dtype(std::move(config->second), *options.storage_dtype);
  }
  return companions;
}

SaveResult with_side_files(const Checkpoint& source, SaveResult saved) {
  const FileSystem& files = local_file_system();
  const fs::path folder = saved.path.parent_path();
  const SaveOptions options;
  Replacement replacement(folder, options);
  for (const auto& [name, path] : side_files_of(source)) {
    if (is_companion(name)) continue;
    const auto file = files.open(path);
    if (files.kind(folder / name) == FileKind::kFile) {
      if (have_same_contents(*file, *files.open(folder / name))) continue;
      const SideFile kind = classify_side_file(name);
      if (kind != SideFile::kAdapter && kind != SideFile::kExtraWeights) {
        saved.warnings.push_back(fmt::format(
            "{} was there already and is kept, but the source's differs. Remove it and convert again to get that one.",
            printable((folder / name).string())));
        continue;
      }
    }
    replacement.put_copy(*file, name);
  }
  return saved;
}

}  // namespace headrace

#include "hub.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <nlohmann/json.hpp>

#include "headrace/error.h"
#include "headrace/text.h"
#include "interpreter.h"

namespace headrace::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// The other end is headrace/commands/hub_files.py. A question and its answer are each a line of JSON.
Json ask(PythonChild& python, const Json& question) {
  python.write(question.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n");
  Json answer = Json::parse(python.read_line());
  if (answer.contains("error")) throw CheckpointError(answer["error"].get<std::string>());
  return answer;
}

class RemoteFile final : public File {
 public:
  RemoteFile(PythonChild& python, fs::path path, std::uint64_t bytes)
      : python_(python), path_(std::move(path)), bytes_(bytes) {}

  const fs::path& path() const override { return path_; }
  std::uint64_t size_bytes() const override { return bytes_; }
  void check_unchanged() const override {}
  bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) const override { return false; }

  std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer, Transfer /*transfer*/) const override {
    const std::uint64_t count = offset < bytes_ ? std::min<std::uint64_t>(buffer.size(), bytes_ - offset) : 0;
    if (count == 0) return 0;
    ask(python_, {{"read", path_.string()}, {"offset", offset}, {"bytes", count}});
    python_.read(buffer.first(count));
    return count;
  }

 private:
  PythonChild& python_;
  fs::path path_;
  std::uint64_t bytes_;
};

std::vector<std::string> texts_of(const std::vector<fs::path>& paths) { return {paths.begin(), paths.end()}; }

bool is_downloaded(const fs::path& path) { return fs::is_symlink(path); }

}  // namespace

// Only for reading, and only on one thread.
class HubRepository::Files final : public FileSystem {
 public:
  void look_ahead(std::vector<fs::path> paths) const {
    std::erase_if(paths, [&](const fs::path& path) {
      return is_downloaded(path) || sizes.contains(path) || !fs::is_regular_file(path);
    });
    if (paths.empty()) return;
    const Json answer = ask(python, {{"examine", texts_of(paths)}});
    for (std::size_t i = 0; i < paths.size(); ++i) sizes[paths[i]] = answer.at("sizes").at(i);
  }

  FileKind kind(const fs::path& path) const override { return local_file_system().kind(path); }
  std::vector<std::string> list(const fs::path& folder) const override { return local_file_system().list(folder); }
  std::shared_ptr<File> open(const fs::path& path) const override {
    look_ahead({path});
    if (is_downloaded(path) || !sizes.contains(path)) return local_file_system().open(path);
    return std::make_shared<RemoteFile>(python, path, sizes.at(path));
  }

  std::shared_ptr<WritableFile> create(const fs::path& /*path*/) override { refuse(); }
  std::shared_ptr<WritableFile> create_unnamed(const fs::path& /*folder*/) override { refuse(); }
  void create_folders(const fs::path& /*folder*/) override { refuse(); }
  void rename(const fs::path& /*from*/, const fs::path& /*to*/) override { refuse(); }
  bool try_link(const fs::path& /*from*/, const fs::path& /*to*/) override { refuse(); }
  std::shared_ptr<void> try_lock(const fs::path& /*folder*/) override { refuse(); }
  void remove(const fs::path& /*path*/) override { refuse(); }
  void sync_folder(const fs::path& /*folder*/) override { refuse(); }

  mutable PythonChild python{"headrace.commands.hub_files"};
  mutable std::map<fs::path, std::uint64_t> sizes;

 private:
  [[noreturn]] static void refuse() {
    throw CheckpointError("A repository on the Hub is only read. Write to a folder.");
  }
};

bool is_hub_name(const std::string& name) {
  const auto may_be_in_one = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("-_./").find(static_cast<char>(c)) != std::string_view::npos;
  };
  const auto is_its_extension = [&](const char* extension) { return name.ends_with(extension); };
  if (name.empty() || name.front() == '.' || name.front() == '/' || name.back() == '/' ||
      std::ranges::count(name, '/') > 1 || !std::ranges::all_of(name, may_be_in_one) ||
      std::ranges::any_of(std::array{".safetensors", ".gguf", ".json", ".bin", ".pt", ".ckpt"}, is_its_extension)) {
    return false;
  }
  std::error_code unreadable;
  return fs::symlink_status(name, unreadable).type() == fs::file_type::not_found;
}

HubRepository::HubRepository(const std::string& name, const std::string& revision, const std::string& gguf_file) {
  Json answer;
  try {
    files_ = std::make_unique<Files>();
    answer = ask(files_->python, {{"open", name}, {"revision", revision}, {"gguf_file", gguf_file}});
  } catch (const HeadraceError& error) {
    throw CheckpointError(fmt::format("{} does not exist on this machine. {}", in_quotes(name), error.what()));
  }
  fs::current_path(answer.at("folder").get<std::string>());
}

HubRepository::~HubRepository() = default;

FileSystem& HubRepository::file_system() { return *files_; }
void HubRepository::look_ahead(const std::vector<fs::path>& paths) { files_->look_ahead(paths); }
std::uint64_t HubRepository::size_bytes(const fs::path& path) { return files_->open(path)->size_bytes(); }
bool HubRepository::has(const fs::path& path) { return is_downloaded(path); }
void HubRepository::download(const std::vector<fs::path>& paths) {
  ask(files_->python, {{"download", texts_of(paths)}});
}

}  // namespace headrace::cli

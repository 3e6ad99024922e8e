// A repository on the Hub, as a folder whose files are fetched only as far as they are read.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "headrace/file_system.h"

namespace headrace::cli {

// Whether nothing is at this path, and it has the form of a repository's name.
bool is_hub_name(const std::string& name);

// A Python process makes the requests, with the user's token and cache. It lays out a temporary folder, with the
// repository's configurations and an empty file for each other one, and this process moves there. So the repository's
// name is that folder's path, and the paths of its files are as messages should show them.
class HubRepository {
 public:
  // `gguf_file` may be empty. It helps to find the repository in the cache. Throws CheckpointError, as all methods do.
  HubRepository(const std::string& name, const std::string& revision, const std::string& gguf_file);
  ~HubRepository();

  // Its files have the repository's contents.
  FileSystem& file_system();

  // Learns the sizes of these files, and the headers of safetensors files, all at once. It only saves time.
  void look_ahead(const std::vector<std::filesystem::path>& paths);
  std::uint64_t size_bytes(const std::filesystem::path& path);
  // Whether the whole file is in the cache, and so can be read as any local file.
  static bool has(const std::filesystem::path& path);
  void download(const std::vector<std::filesystem::path>& paths);

 private:
  class Files;
  std::unique_ptr<Files> files_;
};

}  // namespace headrace::cli

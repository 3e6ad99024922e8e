// The checkpoints that a command's argument names: a file, a folder, a diffusers pipeline or a repository on the Hub.
#pragma once

#include <CLI/App.hpp>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "headrace/checkpoint.h"
#include "hub.h"

namespace headrace::cli {

inline constexpr const char* kModelIndexName = "model_index.json";

struct ModelArguments {
  std::string name;
  std::string gguf_file;
  std::string revision;
  std::string variant;

  // Adds the positional argument, --gguf-file and --revision. This must outlive the command.
  void add_to(CLI::App& command, const std::string& positional);
};

struct Component {
  std::string name;  // Its folder in a pipeline. Empty for a model by itself.
  Checkpoint checkpoint;
};

// For a Hub name it changes the working folder.
class ModelFiles {
 public:
  // Reads headers alone. With `may_lack_variant`, or in a pipeline, the default weights stand in for a variant that is
  // not there. Throws CheckpointError.
  explicit ModelFiles(ModelArguments arguments, bool may_lack_variant = false);

  const std::vector<Component>& components() const { return components_; }
  bool is_pipeline() const { return !components_.front().name.empty(); }
  // A pipeline's folder, or the file by which the checkpoint was opened.
  std::filesystem::path path() const;
  // The files of a pipeline's components that have no weights, such as tokenizers. Its index is the last.
  const std::vector<std::filesystem::path>& other_files() const { return other_files_; }

  bool is_on_hub() const { return hub_.has_value(); }
  struct Download {
    std::uint64_t bytes = 0;          // The weights, with their configuration and tokenizer.
    std::uint64_t lacking_bytes = 0;  // Those that are not in the cache yet.
  };
  Download download_size();
  // After it, the components are local files.
  void download();

 private:
  void open();
  void open_pipeline(const std::filesystem::path& folder);
  Checkpoint open_one(const std::filesystem::path& path, bool may_lack_variant);
  std::vector<std::filesystem::path> needed_files() const;

  ModelArguments arguments_;
  bool may_lack_variant_;
  std::optional<HubRepository> hub_;
  std::vector<Component> components_;
  std::vector<std::filesystem::path> other_files_;
};

}  // namespace headrace::cli

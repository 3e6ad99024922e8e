// Loading and saving modules and tensors, in the files that Python reads and writes.
//
// These functions keep no reference to their arguments. No other thread may use a module while it is loaded, or change
// it while it is saved. They throw CheckpointError and ArgumentError, and after that the module is unchanged.
#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace headrace::libtorch {

// Bytes, or text such as "200MB" or "50%", as parse_size reads it.
struct Size {
  Size(std::integral auto bytes) : text(std::to_string(bytes)) {}
  Size(const char* given) : text(given) {}
  Size(std::string given) : text(std::move(given)) {}

  std::string text;
};

// From a stored name to the model's. An empty result leaves the tensor out.
using Rename = std::function<std::string(std::string)>;

struct LoadOptions {
  std::string variant{};
  std::optional<at::ScalarType> dtype{};  // For floating-point tensors. By default each keeps the one that it has.
  Rename rename{};
  bool allow_missing = false;  // Tensors that the checkpoint lacks then keep their values, if they have any.
};

struct LoadReport {
  std::vector<std::string> missing;
  std::vector<std::string> extra;  // In the checkpoint, and not in the model.
};

// Reads a file, an index or a folder into a module's parameters and buffers, as ordinary tensors. Ties stay ties.
// Quantized weights are decoded, unless the module has their scales too.
LoadReport load(torch::nn::Module& model, const std::filesystem::path& checkpoint, const LoadOptions& options = {});

struct WriteOptions {
  Size max_shard_size = "5GB";
  std::string variant{};
  std::optional<at::ScalarType> storage_dtype{};  // By default, tensors are written as they rest.
};

// A crash leaves the old checkpoint or the new one, whole. Streamed weights pass through in panels, and `folder` may
// be the one that they stream from. For a model that is being trained it is collective, and rank 0 writes.
// One that streams from a quantized checkpoint is saved as an ordinary one, in the dtype that it was quantized from.
void save(const torch::nn::Module& model, const std::filesystem::path& folder, const WriteOptions& options = {});

using StateDict = std::map<std::string, at::Tensor>;

struct StateDictOptions {
  std::string variant{};
  std::optional<at::ScalarType> dtype{};  // For floating-point tensors. By default, the file's.
};

// A tensor with several names is stored once, and comes back as one tensor under all of them.
StateDict load_state_dict(const std::filesystem::path& checkpoint, const StateDictOptions& options = {});
void save_state_dict(const StateDict& tensors, const std::filesystem::path& folder, const WriteOptions& options = {});

}  // namespace headrace::libtorch

// Training checkpoints. Each rank saves its slices, and a manifest makes them a checkpoint once all have.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/checkpoint.h"
#include "headrace/ranks.h"

namespace headrace {

// How far one rank had come since the last update.
struct RankProgress {
  std::int64_t micro_batches = 0;  // The number of micro-batches that a step has ended.
  std::vector<double> losses;      // One for each backward pass since the last step, or NaN if it is unknown.
  bool is_interrupted = false;     // The program did not choose the moment, so it will begin the micro-batch again.
};

struct SnapshotManifest {
  std::int64_t global_steps = 0;
  std::int64_t global_samples = 0;
  std::int64_t skipped_steps = 0;
  LossScaler scaler;                     // Only its scale and its counts are kept.
  std::map<std::string, Shape> shapes;   // The parameters' shapes, by name.
  std::vector<RankProgress> progress{};  // One for each rank, or none if nothing had been accumulated.
  std::int64_t accumulation_steps = 1;
  std::optional<double> learning_rate{};  // It is present only if a C++ program had set one.
};

// Collective. `write_own` saves this rank's tensors as a checkpoint in the folder that it is given. If that fails on
// any rank, or a process is killed, the earlier snapshots stay whole. Of jobs that save one tag at once, the last to
// finish wins. A `root` that begins with "~" is in the home folder.
void save_snapshot(Ranks& ranks, const std::filesystem::path& root, const std::string& tag, bool make_latest,
                   const SnapshotManifest& manifest,
                   const std::function<void(const std::filesystem::path&)>& write_own);

// A snapshot of any number of ranks, with its files open. Immutable and thread-safe.
class Snapshot {
 public:
  // Collective. Without a tag it opens the latest, or returns nothing if there is none. Throws CheckpointError, also if
  // the parameters differ from `shapes`.
  static std::optional<Snapshot> open(Ranks& ranks, const std::filesystem::path& root, std::optional<std::string> tag,
                                      const std::map<std::string, Shape>& shapes);
  // The same for any parameters, and the check that `open` adds.
  static std::optional<Snapshot> open_any(Ranks& ranks, const std::filesystem::path& root,
                                          std::optional<std::string> tag);
  void check_shapes(const std::map<std::string, Shape>& shapes) const;

  const std::filesystem::path& folder() const { return folder_; }
  const SnapshotManifest& manifest() const { return manifest_; }
  int world_size() const { return static_cast<int>(files_.size()); }
  // The file of the rank with this one's number (modulo world_size), from which it takes the undivided tensors.
  const Checkpoint& own() const { return files_[own_]; }
  // A tensor of `own()`. Throws CheckpointError unless it is there with this shape.
  const TensorInfo& tensor(const std::string& key, const Shape& shape) const { return tensor(own(), key, shape); }
  // Values [first, end) of a tensor of `shape` that the ranks saved in slices, as a vector. Throws CheckpointError.
  Weight slice(const std::string& key, const Shape& shape, std::int64_t first, std::int64_t end) const;

 private:
  Snapshot(std::filesystem::path folder, std::string_view manifest, int rank);
  const TensorInfo& tensor(const Checkpoint& file, const std::string& key, const Shape& shape) const;

  std::filesystem::path folder_;
  SnapshotManifest manifest_;
  std::vector<Checkpoint> files_;
  std::size_t own_ = 0;
};

// Reads saved values and drops them, so that a load finds their faults before it has changed anything. Throws
// CheckpointError, also if they cannot be converted to `dtype`.
void check_readable(std::string_view name, const Weight& values, DType dtype);

}  // namespace headrace

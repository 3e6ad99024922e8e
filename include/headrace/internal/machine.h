// What this machine can do, and what about it slows a run.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "headrace/file_system.h"
#include "headrace/internal/estimate.h"

namespace headrace::internal {

struct MeasuringOptions {
  std::shared_ptr<const File> file;  // The disk is timed by reading this.
  std::filesystem::path folder;      // Without a file, by reading one that is written here first, and has no name.
  // The size of the model. A small one would stay in the processor's caches, and is measured in as little.
  std::uint64_t model_bytes = std::uint64_t{1} << 40;
  bool is_exact = false;  // No product rounds its activations.
};

// Each figure takes up to half a second and 256 MiB, and is measured once. The disk's may throw CheckpointError. Not
// thread-safe.
class MeasuredMachine final : public Machine {
 public:
  explicit MeasuredMachine(MeasuringOptions options);

  int threads() const { return threads_; }
  double disk_bytes_per_second() override;
  double memory_bytes_per_second() override;
  double product_bytes_per_second(const WeightLayout& weight, std::int64_t tokens) override;
  double seconds_per_weight() override;

 private:
  MeasuringOptions options_;
  int threads_;
  std::uint64_t sample_bytes_;
  std::optional<double> disk_;
  std::optional<double> memory_;
  std::optional<double> overhead_;
  std::vector<std::tuple<StorageFormat, std::int64_t, double>> products_;
};

// The most memory that a budget and the page cache can have between them.
std::uint64_t memory_for_weights();

// The nearest folder that exists to where huggingface_hub keeps its downloads.
std::filesystem::path download_folder();

struct Finding {
  std::string name;    // Such as "direct_io".
  std::string value;   // For people.
  std::string remedy;  // What it costs, and what to do. Empty if it slows nothing.
};

// For models in `folder`, which is absolute and has no links in it. `root` stands for "/" when looking for proc/ and
// sys/.
std::vector<Finding> examine_machine(const std::filesystem::path& folder, const std::filesystem::path& root = "/");

}  // namespace headrace::internal

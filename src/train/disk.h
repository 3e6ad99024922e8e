// The inside of an Offload: its two files, the lanes that work on them, and the jobs that are under way.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <string>

#include "headrace/offload.h"
#include "train/lanes.h"

namespace headrace::detail {

class Disk {
 public:
  enum Tier : std::uint8_t { kParameters, kOptimizer };

  explicit Disk(const OffloadOptions& options);
  ~Disk();

  // For a budget whose store would be less than the least.
  [[noreturn]] static void refuse_budget(std::uint64_t budget_bytes, const SmallestBudget& store);

  bool holds(Tier tier) const { return files_[tier].folder.has_value(); }
  // Whether a slice's master must lie apart from its values. Other optimizers than the engine's need it in memory.
  static bool needs_master(const SliceSize& slice, const Disk* disk);
  void reserve(std::span<const SliceSize> slices);
  // In memory, unless the disk holds that tier.
  Slice take(Tier tier, DType dtype, std::int64_t size);
  // Another process's file, opened once.
  std::shared_ptr<const File> open_shared(const std::string& address);

  std::int64_t chunk_values() const { return sizes_.chunk_values; }
  // `owner` is kept until the job is done. It waits first while too much is kept that way.
  std::shared_ptr<Job> start(std::int64_t chunks, Job::Work work, std::shared_ptr<const void> owner,
                             std::uint64_t owned_bytes);
  // A failure is kept for `check`.
  void finish(Job& job);
  void finish_all();
  void check(std::string_view remedy = "resume with load_checkpoint") const;
  void clear_failure();

  // These two are thread-safe, and take `count` values from `first` on, which is where a chunk begins.
  void read(const Slice& slice, std::int64_t first, std::int64_t count, std::byte* buffer);
  void write(const Slice& slice, std::int64_t first, std::int64_t count, const std::byte* buffer);

  WeightStore& store() { return store_; }
  // With the buffers and the traffic of the lanes.
  StoreStats added_to(StoreStats stats) const;

 private:
  struct Sizes {
    explicit Sizes(const OffloadOptions& options);
    std::optional<Budget> shared;  // Then the buffers lie in it. A budget of the disk's own is divided instead.
    std::uint64_t budget_bytes;
    int lanes;
    std::int64_t chunk_values;
    std::uint64_t buffer_bytes;  // Of all the lanes.
  };
  struct TierFile {
    std::optional<std::filesystem::path> folder;
    std::shared_ptr<WritableFile> file;
    std::uint64_t used_bytes = 0;
    std::uint64_t reserved_bytes = 0;
  };
  struct Running {
    std::shared_ptr<Job> job;
    std::shared_ptr<const void> owner;
    std::uint64_t owned_bytes;
  };

  Lease take_buffers();
  void make_room(Tier tier, std::uint64_t bytes);
  void finish_oldest();

  const Sizes sizes_;
  FileSystem& file_system_;
  TierFile files_[2];
  std::map<std::string, std::shared_ptr<const File>> others_files_;
  WeightStore store_;
  std::deque<Running> running_;
  std::uint64_t owned_bytes_ = 0;
  std::optional<std::string> failure_;
  std::atomic<std::uint64_t> bytes_read_ = 0;
  std::atomic<std::uint64_t> bytes_written_ = 0;
  Lanes lanes_;
};

}  // namespace headrace::detail

// One rank's training state, in memory or on a disk, and the steps that stream through it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

#include "headrace/optimizer.h"
#include "headrace/weight_store.h"

namespace headrace {

namespace detail {
class Chunk;
class Disk;
class Job;
}  // namespace detail

// A flat run of values, in memory or in a file. Copies refer to the same values, and keep them alive.
struct Slice {
  DType dtype = DType::kF32;
  std::int64_t size = 0;
  std::shared_ptr<std::byte> memory;   // It is null if the values are in `file`.
  std::shared_ptr<WritableFile> file;  // It has room for the padding of direct requests.
  std::uint64_t offset = 0;

  // A slice of zeros, which take up memory only once they are touched.
  static Slice in_memory(DType dtype, std::int64_t size);

  explicit operator bool() const { return memory || file; }
  std::uint64_t size_bytes() const { return static_cast<std::uint64_t>(size) * element_bytes(dtype); }
  // Weights are immutable, so one that is made from this extent must be dropped when the values change.
  Extent extent() const;
};

struct OffloadOptions {
  // The memory for the store and the buffers together, in a budget of their own.
  std::optional<std::uint64_t> budget_bytes;
  // The folders for what rests on a disk. An empty path is a temporary folder. Without one, that part stays in memory.
  std::optional<std::filesystem::path> parameters;
  std::optional<std::filesystem::path> optimizer;
  FileSystem* file_system = nullptr;  // Null for the local one. It must outlive every slice.
  std::optional<Budget> budget{};     // In place of budget_bytes. With neither, it is Budget::by_default().
  std::optional<std::uint64_t> most_buffer_bytes{};  // Otherwise the buffers may take a quarter of a shared budget.
};

// What is needed to claim the space for a slice.
struct SliceSize {
  DType dtype = DType::kF32;
  std::int64_t size = 0;
  bool is_trained = false;
  bool stays_in_memory = false;  // The values stay in memory, even if the optimizer's state is on a disk.
};

// The disk below a training run. Its files have no names, so runs can share a folder and leave nothing behind. Copies
// refer to the same files. Only `store` and `stats` are thread-safe.
class Offload {
 public:
  // Throws BudgetError.
  explicit Offload(const OffloadOptions& options);

  // Claims the space for these slices at once. Throws CheckpointError if the disk lacks it.
  void reserve(std::span<const SliceSize> slices);
  bool holds_parameters() const;
  bool holds_optimizer() const;
  // The store that streams the parameters, in what the buffers leave of the budget.
  WeightStore& store() const;
  // The statistics of the store and the buffers together.
  StoreStats stats() const;
  // What `stats` adds to the store's.
  StoreStats stats_beside_store() const;

  // Waits for the work in the background. After any failed read or write the state is incomplete, and this
  // throws CheckpointError until `clear_failure` is called.
  void settle();
  // Forgets a failed read or write. Call it only when all the state is replaced, as by loading a checkpoint.
  void clear_failure();
  // The former name of `clear_failure`.
  void forgive() { clear_failure(); }

 private:
  friend class DiskParameter;
  friend class SliceState;
  friend class Shard;
  std::shared_ptr<detail::Disk> disk_;
};

// Values in memory that `owner` keeps alive. It is released on a thread that calls the engine, never on one of its own.
struct SharedValues {
  const std::byte* data = nullptr;
  std::shared_ptr<const void> owner;
};

// One slice of a parameter, with its float32 master, summed gradient and Adam moments. Not thread-safe. With an
// offload, any call may throw CheckpointError.
class SliceState {
 public:
  // If `values` are given, the state refers to them and allocates none of its own.
  SliceState(const SliceSize& size, const std::optional<Offload>& offload, Slice values = {});
  SliceState(const SliceState&) = delete;
  ~SliceState();

  const Slice& values() const { return values_; }
  // The float32 values that the optimizer steps. They are `values()` itself, unless a trained slice has another dtype,
  // or has its values on a disk and its optimizer's state in memory.
  const Slice& master() const { return master_; }
  bool has_own_master() const { return has_own_master_; }
  // These three are empty unless the slice is trained. They hold nothing useful before a gradient or a step.
  const Slice& gradient() const { return gradient_; }
  const Slice& first_moments() const { return first_moments_; }
  const Slice& second_moments() const { return second_moments_; }

  // Replaces the values and the master with those of `source`, from index `first` on.
  void set(const Weight& source, std::int64_t first, int threads);
  // Replaces Adam's moments with the first values of these two weights.
  void set_moments(const Weight& first_moments, const Weight& second_moments, int threads);
  // As `set`, but the master keeps its extra bits wherever the new value is still its rounding.
  void edit(const Weight& source, std::int64_t first, int threads);
  // As `edit`, for values that the program has changed in place. A step does this by itself.
  void follow_edits(int threads);
  // Rounds the master into the values, after another optimizer has stepped it.
  void follow_master(int threads);

  // Adds the parts to the summed gradient, in order. On a disk this goes on in the background.
  void add_gradient(std::span<const SharedValues> parts, int threads);
  // Replaces the summed gradient with the first values of `source`, multiplied by `factor`.
  void set_gradient(const Weight& source, float factor, int threads);
  bool has_gradient() const { return has_gradient_; }
  double gradient_squares();
  void discard_gradient();

  std::int64_t steps = 0;  // The number of Adam steps so far. At 0 the moments count as zeros.

 private:
  friend void adam_steps(std::span<const std::pair<SliceState*, AdamSettings>>, float, int);
  using Work = std::function<void(detail::Chunk&)>;

  // Begins the work on every chunk. If the state is in memory, it does all the work and returns null.
  std::shared_ptr<detail::Job> start(int threads, Work work, std::shared_ptr<const void> owner = {},
                                     std::uint64_t owned_bytes = 0);
  void run(int threads, Work work);
  void await_background();

  std::shared_ptr<detail::Disk> disk_;
  Slice values_, master_, gradient_, first_moments_, second_moments_;
  bool has_own_master_ = false;
  bool has_gradient_ = false;
  std::vector<double> squares_;  // The sum of squares of each chunk of the gradient.
  std::shared_ptr<detail::Job> background_;
};

// Takes one Adam step on each slice that has a gradient, and discards that gradient. Reading, stepping and writing
// overlap.
void adam_steps(std::span<const std::pair<SliceState*, AdamSettings>> slices, float gradient_factor, int threads);

}  // namespace headrace

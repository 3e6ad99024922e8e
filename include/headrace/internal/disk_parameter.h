// A parameter that a program's own optimizer trains, with all that is kept for it on a disk.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "headrace/offload.h"

namespace headrace {

// Whether a store's budget has room for training so many bytes of its weights in memory, with a gradient and two
// moments for each. On an accelerator it is `device_budget_bytes` that counts.
bool has_room_for_training(const WeightStore& store, std::uint64_t trained_bytes,
                           std::optional<std::uint64_t> device_budget_bytes);

// A disk in the store's offload_dir, whose buffers come out of its budget. Throws BudgetError if that cannot spare
// them.
Offload open_disk_beside(const WeightStore& store);

// Unlike SliceState it has no float32 master: as in PyTorch's Adam, every part has the parameter's dtype, and only the
// arithmetic is wider. Work goes on in the background, and a later call waits for it. Not thread-safe. Any call may
// throw CheckpointError. A child that is forked after `flush` can read the parts as they were then, and cannot change
// them. The parent writes to other places on the disk for as long as that child runs.
class DiskParameter {
 public:
  enum Part : std::uint8_t { kValues, kGradient, kFirstMoments, kSecondMoments };

  // Throws ArgumentError unless the dtype is float32, bfloat16 or float16.
  DiskParameter(const Offload& offload, DType dtype, std::int64_t size);
  DiskParameter(const DiskParameter&) = delete;
  ~DiskParameter();

  // The size of one part. All have the same.
  std::uint64_t size_bytes() const { return size_ * element_bytes(dtype_); }

  // Claims a part's space, unless it has it. The methods that write a part do so too.
  void claim(Part part);
  void set(Part part, const Weight& source);
  // Writes values from `first` on, in the parameter's dtype.
  void read(Part part, std::int64_t first, std::span<std::byte> destination);
  // A weight that is made from it must be dropped before the part changes.
  Extent extent(Part part);
  // Call it when an operation uses the values. Now and then it returns the allocator's free pages to the system.
  void note_use() const;

  // Makes the gradient zeros, and costs nothing.
  void clear_gradient();
  // Adds values of the parameter's dtype, which must not change before `settle` or another call.
  void add_gradient(SharedValues values);
  // Costs nothing either: the factor is applied when the gradient is next used.
  void scale_gradient(double factor) { scale_ *= factor; }
  double gradient_norm();

  // Takes Adam's update number `step`, from 1. Without `has_moments` they count as zeros. The gradient stays as it is.
  void step(const AdamSettings& settings, std::int64_t step, double gradient_factor, bool has_moments);
  void settle();
  // As `settle`, and writes the gradient too if clearing or scaling it has been put off.
  void flush();

 private:
  using Places = std::array<Slice, 4>;
  using Work = std::function<void(detail::Chunk&)>;

  // Where a part rested during the forks [first_fork, end_fork).
  struct FormerPlace {
    Part part;
    Slice slice;
    std::uint64_t first_fork;
    std::uint64_t end_fork;
  };

  Slice take_place(Part part);
  // Moves those of these parts that a running child may read to new places. Returns where all parts have their values.
  Places prepare_to_write(std::initializer_list<Part> written);
  void start(Work work, std::shared_ptr<const void> owner = {});
  void update_gradient(SharedValues addend);
  // The part, once its bytes on the disk are its values.
  const Slice& settled(Part part);

  std::shared_ptr<detail::Disk> disk_;
  DType dtype_;
  std::int64_t size_;
  Places parts_;
  std::array<std::uint64_t, 4> forks_before_{};  // How many forks there had been when each part was last written.
  std::vector<FormerPlace> former_places_;
  bool is_cleared_ = true;       // The gradient is zeros, whatever the disk holds.
  double scale_ = 1;             // The gradient is what the disk holds, times this.
  std::vector<double> squares_;  // The sum of squares of each chunk that the disk holds.
  std::shared_ptr<detail::Job> background_;
};

}  // namespace headrace

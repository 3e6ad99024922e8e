// The way from one budget's memory to devices. It pins that memory, and keeps each panel in place until its copy is
// done.
#pragma once

#include <deque>
#include <mutex>
#include <set>

#include "device/piece_layout.h"
#include "headrace/device.h"
#include "stream/holds.h"

namespace headrace::detail {

// Thread-safe. All the devices above a budget share one, so that an idle device cannot keep the ring from the rest.
class Uplink {
 public:
  static std::shared_ptr<Uplink> of(StoreState& store, const std::shared_ptr<Device>& device);

  Uplink(std::shared_ptr<BudgetState> budget, std::shared_ptr<Device> pinner)
      : budget_(std::move(budget)), pinner_(std::move(pinner)) {}
  Uplink(const Uplink&) = delete;
  ~Uplink();

  struct Progress {
    std::int64_t row = 0;  // The first whose copy has not begun.
    Device::Event copied;  // Follows the copies that have.
  };
  // Starts copying the rows of the piece at `offset`, from `progress.row` on. Unless it `may_wait`, it stops at rows
  // that are not in memory yet. Returns how many bytes that is.
  std::uint64_t copy(const std::shared_ptr<Device>& device, const std::shared_ptr<WeightState>& weight,
                     const PieceLayout& piece, std::uint64_t offset, Progress& progress, bool may_wait,
                     const Execution& execution);
  // Waits for every copy, and says whether there was any. Without `waits_for_turn` it gives up if another thread is
  // copying.
  bool finish(bool waits_for_turn = true);

 private:
  // Copies that were queued together, and the rows that they read.
  struct Batch {
    std::shared_ptr<Device> device;
    std::shared_ptr<WeightState> weight;
    std::vector<Hold> holds;
    Device::Event done;
  };

  void pin(std::uint64_t segment);
  void start_copy(Device& device, std::span<const std::byte> bytes, std::uint64_t offset);
  // Releases the rows of the batches that are done. With `waits`, it first waits for the oldest.
  void release_copied(bool waits);

  const std::shared_ptr<BudgetState> budget_;
  const std::shared_ptr<Device> pinner_;
  std::recursive_mutex mutex_;  // A copy that seeks room may end those before it.
  std::deque<Batch> batches_;
  std::uint64_t bytes_held_ = 0;
  std::uint64_t ring_bytes_held_ = 0;  // Those of them that are not resident.
  std::set<std::uint64_t> pinned_segments_;
  bool can_pin_ = true;
};

}  // namespace headrace::detail

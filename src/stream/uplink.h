// The way from one store's memory to devices. It pins that memory, and keeps each panel in place until its copy is
// done.
#pragma once

#include <deque>
#include <mutex>
#include <set>

#include "headrace/device.h"
#include "stream/pool.h"

namespace headrace::detail {

// Thread-safe. All the devices of a store share one, so that an idle device cannot keep the store's ring from the rest.
class Uplink {
 public:
  static std::shared_ptr<Uplink> of(const std::shared_ptr<Pool>& pool, const std::shared_ptr<Device>& device);

  Uplink(std::shared_ptr<Pool> pool, std::shared_ptr<Device> pinner)
      : pool_(std::move(pool)), pinner_(std::move(pinner)) {}
  Uplink(const Uplink&) = delete;
  ~Uplink();

  struct Progress {
    std::int64_t row = 0;  // The first whose copy has not begun.
    Device::Event copied;  // Follows the copies that have.
  };
  // Starts copying the rows from `progress.row` to `end_row`, the first of them to `offset`. Unless it `may_wait`, it
  // stops at rows that are not in memory yet.
  void copy(const std::shared_ptr<Device>& device, const std::shared_ptr<WeightState>& weight, Progress& progress,
            std::int64_t end_row, std::uint64_t offset, bool may_wait, const Execution& execution);
  // Waits for every copy.
  void finish();

 private:
  struct Flight {
    std::shared_ptr<Device> device;
    std::shared_ptr<WeightState> weight;
    std::vector<Pool::Hold> holds;
    Device::Event done;
  };

  void start_copy(Device& device, std::span<const std::byte> bytes, std::uint64_t offset);
  // Lets go of what has arrived, and with `waits` of the oldest flight in any case.
  void land(bool waits);

  const std::shared_ptr<Pool> pool_;
  const std::shared_ptr<Device> pinner_;
  std::mutex mutex_;
  std::deque<Flight> flights_;
  std::uint64_t ring_bytes_held_ = 0;
  std::set<std::uint64_t> pinned_segments_;
  bool can_pin_ = true;
};

}  // namespace headrace::detail

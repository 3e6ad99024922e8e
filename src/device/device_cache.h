// The pieces that have a place in a device's memory: copying them there ahead of their use, and dropping them again.
// Not thread-safe.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "device/piece.h"
#include "headrace/internal/decoding_device.h"

namespace headrace::detail {

class DeviceCache {
 public:
  DeviceCache(std::shared_ptr<Device> device, std::uint64_t ring_bytes)
      : device_(std::move(device)), ring_bytes_(ring_bytes), arena_(*device_) {}
  DeviceCache(const DeviceCache&) = delete;
  ~DeviceCache();

  const std::shared_ptr<Device>& device() const { return device_; }
  // Null unless the device can decode packed pieces.
  internal::DecodingDevice* decoder() const { return dynamic_cast<internal::DecodingDevice*>(device_.get()); }
  DeviceArena& arena() { return arena_; }
  // Without the budget's size.
  DeviceStats stats() const;

  // Residents lie below this offset from now on. Gaps among them then cannot take the room of the scratch, which would
  // drop what has been prefetched at every operation.
  void confine_residents(std::optional<std::uint64_t> end) { residents_end_ = end; }

  // These pieces will be used next, in order. The first `in_use` of them are sure to be.
  void expect(std::deque<Piece*> upcoming, std::size_t in_use);
  // Starts the copies of what is expected, as far as there is room and the host has the rows at hand.
  void prefetch(const Execution& execution);
  // Copies all that is expected and has room, waiting for the host where it must.
  void load_expected(const Execution& execution);

  // Pins the piece, and makes it usable by what is queued on kCompute from now on. False if there is no room.
  bool acquire(Piece& piece, const Execution& execution);
  // `fence` is recorded if it is needed and null.
  void release(Piece& piece, Device::Event& fence);
  // For kCompute, after dropping pieces if it must. Empty if there is no room.
  DeviceBlock take_scratch(std::uint64_t bytes) { return make_room(bytes, Device::Stream::kCompute); }

  // Makes a block, which the work on kCompute up to `filled` has written, the weight's widened copy.
  void keep_widened(DeviceWeight& weight, DeviceBlock block, Device::Event filled);

  void drop(Piece& piece, Device::Event fence = nullptr);
  void drop(DeviceWeight& weight);
  void drop_all();
  // For a weight that is about to be destroyed.
  void remove(DeviceWeight& weight);

 private:
  DeviceBlock take_block(Piece& piece);
  void place(Piece& piece, DeviceBlock block);
  bool copy(Piece& piece, bool may_wait, const Execution& execution);
  DeviceBlock make_room(std::uint64_t bytes, Device::Stream stream);

  const std::shared_ptr<Device> device_;
  const std::uint64_t ring_bytes_;
  DeviceArena arena_;
  std::optional<std::uint64_t> residents_end_;
  DeviceStats counters_;
  std::deque<Piece*> upcoming_;
  std::map<std::uint64_t, Piece*> placed_;  // The pieces that have a block, by its offset.
  std::vector<Piece*> ring_;                // Those of them that do not stay. The oldest is first.
};

}  // namespace headrace::detail

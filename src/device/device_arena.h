// A device's memory. Work on it is only queued, so a range that was given back is fenced until that work is done.
#pragma once

#include <map>
#include <optional>

#include "base/free_ranges.h"
#include "headrace/device.h"

namespace headrace::detail {

struct DeviceBlock {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;  // 0 if there is none.
  explicit operator bool() const { return bytes > 0; }
};

// Not thread-safe.
class DeviceArena {
 public:
  // What the fastest products want.
  static constexpr std::uint64_t kAlignment = 256;

  explicit DeviceArena(Device& device) : device_(device) {}

  // Nothing may be held.
  void resize(std::uint64_t bytes);
  // The block is for work on `stream`, which is held back until the last work on that range is done. With a zone, it
  // is taken from among the last `zone_bytes`.
  DeviceBlock take(std::uint64_t bytes, Device::Stream stream, std::optional<std::uint64_t> zone_bytes = std::nullopt);
  // Whether `take` without a zone would give a block that ends by `end`.
  bool has_room_below(std::uint64_t bytes, std::uint64_t end) const;
  // Empties `block`. `fence` follows the last work on it, and is null if that is known to be done.
  void give_back(DeviceBlock& block, const Device::Event& fence);

  std::uint64_t size_bytes() const { return size_bytes_; }
  std::uint64_t held_bytes() const { return held_bytes_; }
  std::uint64_t peak_bytes() const { return peak_bytes_; }

 private:
  struct Fence {
    std::uint64_t end;
    Device::Event event;
  };

  Device& device_;
  FreeRanges free_{0};
  std::map<std::uint64_t, Fence> fences_;  // By where they begin. They do not overlap.
  std::uint64_t size_bytes_ = 0;
  std::uint64_t held_bytes_ = 0;
  std::uint64_t peak_bytes_ = 0;
};

}  // namespace headrace::detail

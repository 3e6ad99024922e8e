#include "stream/uplink.h"

#include <algorithm>

namespace headrace::detail {
namespace {

// Pinning makes memory real, so the arena is pinned only where it is used. A copy cannot span two pinned ranges.
constexpr std::uint64_t kSegmentBytes = 64 * kMiB;

std::span<std::byte> segment_of(std::span<std::byte> arena, std::uint64_t number) {
  return arena.subspan(number * kSegmentBytes, std::min(kSegmentBytes, arena.size() - number * kSegmentBytes));
}

}  // namespace

std::shared_ptr<Uplink> Uplink::of(const std::shared_ptr<Pool>& pool, const std::shared_ptr<Device>& device) {
  return pool->uplink([&] { return std::make_shared<Uplink>(pool, device); });
}

Uplink::~Uplink() {
  try {
    finish();
    for (const std::uint64_t number : pinned_segments_) pinner_->unpin(segment_of(pool_->memory(), number));
  } catch (const std::exception&) {  // A device that has failed, or belongs to a parent process, copies no more.
    for (Flight& flight : flights_) {
      for (Pool::Hold& hold : flight.holds) pool_->let_go(hold);
    }
  }
}

void Uplink::finish() {
  const std::lock_guard lock(mutex_);
  while (!flights_.empty()) land(true);
}

void Uplink::land(bool waits) {
  for (; !flights_.empty(); waits = false) {
    Flight& flight = flights_.front();
    if (!flight.done) {  // Queuing it failed part of the way.
      flight.device->synchronize();
    } else if (waits) {
      flight.device->wait(flight.done);
    } else if (!flight.device->is_done(flight.done)) {
      return;
    }
    for (Pool::Hold& hold : flight.holds) {
      ring_bytes_held_ -= hold.ring_bytes;
      pool_->let_go(hold);
    }
    flights_.pop_front();
  }
}

void Uplink::start_copy(Device& device, std::span<const std::byte> bytes, std::uint64_t offset) {
  const std::span<std::byte> arena = pool_->memory();
  while (!bytes.empty()) {
    const auto position = static_cast<std::uint64_t>(bytes.data() - arena.data());
    const std::uint64_t number = position / kSegmentBytes;
    if (can_pin_ && !pinned_segments_.contains(number) && (can_pin_ = pinner_->pin(segment_of(arena, number)))) {
      pinned_segments_.insert(number);
    }
    const std::uint64_t count = std::min<std::uint64_t>(bytes.size(), (number + 1) * kSegmentBytes - position);
    device.start_copy(bytes.first(count), offset);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void Uplink::copy(const std::shared_ptr<Device>& device, const std::shared_ptr<WeightState>& weight, Progress& progress,
                  std::int64_t end_row, std::uint64_t offset, bool may_wait, const Execution& execution) {
  const std::lock_guard lock(mutex_);
  const auto is_open = [&] { return !flights_.empty() && !flights_.back().done; };
  const auto close = [&] {
    if (is_open()) progress.copied = flights_.back().done = device->record(Device::Stream::kCopy);
  };
  land(false);
  while (progress.row < end_row) {
    // The other half of the ring is for the reads that follow, and for whoever else uses the store.
    if (ring_bytes_held_ >= pool_->split().ring_bytes / 2) {
      if (!may_wait) break;
      close();
      land(true);
      continue;
    }
    std::optional<Pool::Hold> hold;
    try {
      hold = pool_->hold(*weight, progress.row, end_row, may_wait, execution);
    } catch (...) {
      close();
      throw;
    }
    if (!hold) break;
    if (!is_open()) flights_.push_back({device, weight});
    flights_.back().holds.push_back(*hold);
    ring_bytes_held_ += hold->ring_bytes;
    start_copy(*device, hold->bytes, offset);
    offset += hold->bytes.size();
    progress.row += static_cast<std::int64_t>(hold->bytes.size() / weight->row_bytes);
  }
  close();
}

}  // namespace headrace::detail

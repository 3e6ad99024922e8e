#include "device/uplink.h"

#include <algorithm>

namespace headrace::detail {
namespace {

// Pinning makes memory real, so the arena is pinned only where it is used. A copy cannot span two pinned ranges.
constexpr std::uint64_t kSegmentBytes = 64 * kMiB;

std::span<std::byte> segment_of(std::span<std::byte> arena, std::uint64_t number) {
  return arena.subspan(number * kSegmentBytes, std::min(kSegmentBytes, arena.size() - number * kSegmentBytes));
}

}  // namespace

std::shared_ptr<Uplink> Uplink::of(StoreState& store, const std::shared_ptr<Device>& device) {
  const std::shared_ptr<BudgetState>& budget = store.shared_budget();
  const Lock lock = budget->monitor.lock();
  store.owner.feeds_device = true;
  auto uplink = budget->uplink.lock();
  if (uplink) return uplink;
  budget->uplink = uplink = std::make_shared<Uplink>(budget, device);
  budget->cache.set_copy_ender([weak = budget->uplink](bool waits_for_turn) {
    const auto alive = weak.lock();
    return alive && alive->finish(waits_for_turn);
  });
  return uplink;
}

Uplink::~Uplink() {
  try {
    finish();
    for (const std::uint64_t number : pinned_segments_)
      pinner_->unpin(segment_of(budget_->memory.arena().bytes(), number));
  } catch (const std::exception&) {  // A device that has failed, or belongs to a parent process, copies no more.
    for (Batch& batch : batches_) {
      for (Hold& hold : batch.holds) release_hold(*batch.weight, hold);
    }
  }
  const Lock lock = budget_->monitor.lock();
  for (const std::uint64_t number : pinned_segments_) {
    budget_->pinned_pages.remove(segment_of(budget_->memory.arena().bytes(), number));
  }
}

void Uplink::pin(std::uint64_t segment) {
  const std::span<std::byte> pages = segment_of(budget_->memory.arena().bytes(), segment);
  can_pin_ = pinner_->pin(pages);
  if (!can_pin_) return;
  pinned_segments_.insert(segment);
  const Lock lock = budget_->monitor.lock();
  budget_->pinned_pages.add(pages);
}

bool Uplink::finish(bool waits_for_turn) {
  const auto lock = waits_for_turn ? std::unique_lock(mutex_) : std::unique_lock(mutex_, std::try_to_lock);
  if (!lock || batches_.empty()) return false;
  while (!batches_.empty()) release_copied(true);
  return true;
}

void Uplink::release_copied(bool waits) {
  for (; !batches_.empty(); waits = false) {
    Batch& batch = batches_.front();
    if (!batch.done) {  // Queuing it failed, or ran out of room, part of the way.
      batch.device->synchronize();
    } else if (waits) {
      batch.device->wait(batch.done);
    } else if (!batch.device->is_done(batch.done)) {
      return;
    }
    for (Hold& hold : batch.holds) {
      bytes_held_ -= hold.bytes;
      ring_bytes_held_ -= hold.ring_bytes;
      release_hold(*batch.weight, hold);
    }
    batches_.pop_front();
  }
}

void Uplink::start_copy(Device& device, std::span<const std::byte> bytes, std::uint64_t offset) {
  const std::span<std::byte> arena = budget_->memory.arena().bytes();
  while (!bytes.empty()) {
    const auto position = static_cast<std::uint64_t>(bytes.data() - arena.data());
    const std::uint64_t number = position / kSegmentBytes;
    if (can_pin_ && !pinned_segments_.contains(number)) pin(number);
    const std::uint64_t count = std::min<std::uint64_t>(bytes.size(), (number + 1) * kSegmentBytes - position);
    device.start_copy(bytes.first(count), offset);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::uint64_t Uplink::copy(const std::shared_ptr<Device>& device, const std::shared_ptr<WeightState>& weight,
                           const PieceLayout& piece, std::uint64_t offset, Progress& progress, bool may_wait,
                           const Execution& execution) {
  const std::lock_guard lock(mutex_);
  const auto is_open = [&] { return !batches_.empty() && !batches_.back().done; };
  const auto close = [&] {
    if (is_open()) progress.copied = batches_.back().done = device->record(Device::Stream::kCopy);
  };
  release_copied(false);
  std::uint64_t bytes = 0;
  while (progress.row < piece.end_row) {
    // The other half of the ring is for the reads that follow, and for whoever else uses the store. Residents that
    // are held cannot make room for those either, so they are limited too.
    const BudgetSplit& split = budget_->memory.split();
    if (ring_bytes_held_ >= split.ring_bytes / 2 || bytes_held_ >= split.budget_bytes / 4) {
      if (!may_wait) break;
      close();
      release_copied(true);
      continue;
    }
    std::optional<Hold> hold;
    try {
      hold = hold_rows(*weight, piece.format, progress.row, piece.end_row, may_wait, execution);
    } catch (...) {
      close();
      throw;
    }
    if (!hold) break;
    if (!is_open()) batches_.push_back({device, weight});
    batches_.back().holds.push_back(*hold);
    bytes_held_ += hold->bytes;
    ring_bytes_held_ += hold->ring_bytes;
    for (std::size_t plane = 0; plane < encoding_of(piece.format).planes.size(); ++plane) {
      // Earlier rows have brought the bytes that they share with these.
      const ByteRange sent = piece.range_of(plane, piece.first_row, progress.row);
      const ByteRange own = piece.range_of(plane, progress.row, progress.row + hold->rows.rows);
      const std::uint64_t shared = sent.offset + sent.bytes - own.offset;
      start_copy(*device, {hold->rows.planes[plane] + shared, own.bytes - shared}, offset + own.offset + shared);
      bytes += own.bytes - shared;
    }
    progress.row += hold->rows.rows;
  }
  close();
  return bytes;
}

}  // namespace headrace::detail

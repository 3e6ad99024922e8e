#include "device/device_cache.h"

#include <algorithm>

namespace headrace::detail {

using Stream = Device::Stream;

DeviceCache::~DeviceCache() {
  try {
    // The memory must not be reused while a stream still works on it.
    if (arena_.size_bytes() > 0) device_->synchronize();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a device that has failed works on nothing.
  }
}

DeviceStats DeviceCache::stats() const {
  DeviceStats stats = counters_;
  stats.held_bytes = arena_.held_bytes();
  stats.peak_bytes = arena_.peak_bytes();
  return stats;
}

void DeviceCache::expect(std::deque<Piece*> upcoming, std::size_t in_use) {
  upcoming_ = std::move(upcoming);
  // What a wrong guess left behind must not keep the ring from what is needed sooner.
  const auto near =
      upcoming_.begin() + static_cast<std::ptrdiff_t>(std::min(upcoming_.size(), 2 * ring_.size() + in_use));
  for (Piece* piece : std::vector(ring_)) {
    if (piece->pins == 0 && std::find(upcoming_.begin(), near, piece) == near) drop(*piece);
  }
}

DeviceBlock DeviceCache::take_block(Piece& piece) {
  piece.is_displaced = piece.is_resident() && residents_end_ && !arena_.has_room_below(piece.bytes, *residents_end_);
  return arena_.take(piece.bytes, Stream::kCopy, piece.stays() ? std::nullopt : std::optional(ring_bytes_));
}

void DeviceCache::place(Piece& piece, DeviceBlock block) {
  piece.block = block;
  piece.progress = {piece.first_row};
  if (!block) return;
  placed_.emplace(block.offset, &piece);
  if (!piece.stays()) ring_.push_back(&piece);
}

bool DeviceCache::copy(Piece& piece, bool may_wait, const Execution& execution) {
  const auto host = piece.weight->host.lock();
  if (!host || piece.is_copied()) return true;
  counters_.bytes_copied +=
      piece.weight->model.uplink->copy(device_, host, piece, piece.block.offset, piece.progress, may_wait, execution);
  return piece.is_copied();
}

void DeviceCache::prefetch(const Execution& execution) {
  constexpr std::size_t kMostPiecesToRead = 256;
  auto next = upcoming_.begin();
  for (; next != upcoming_.end(); ++next) {
    Piece& piece = **next;
    if (piece.is_settled()) continue;
    if (!piece.block) place(piece, take_block(piece));
    if (!piece.block || !copy(piece, false, execution)) break;
  }
  // The host reads on from where the copies have stopped.
  std::vector<std::shared_ptr<WeightState>> hosts;
  std::vector<RowRange> expected;
  for (; next != upcoming_.end() && expected.size() < kMostPiecesToRead; ++next) {
    const Piece& piece = **next;
    auto host = piece.weight->host.lock();
    if (!host || piece.is_copied() || piece.is_settled() || (!hosts.empty() && host->store != hosts.front()->store))
      continue;
    expected.push_back({host.get(), piece.block ? piece.progress.row : piece.first_row, piece.end_row});
    hosts.push_back(std::move(host));
  }
  if (!hosts.empty()) expect_rows(*hosts.front()->store, expected);
}

void DeviceCache::load_expected(const Execution& execution) {
  for (; !upcoming_.empty(); upcoming_.pop_front()) {
    prefetch(execution);
    Piece& piece = *upcoming_.front();
    if (piece.block) copy(piece, true, execution);
  }
}

// From the ring, the piece that was placed last. Of the residents the highest, so that the gap grows in one piece.
DeviceBlock DeviceCache::make_room(std::uint64_t bytes, Stream stream) {
  for (;;) {
    if (const DeviceBlock block = arena_.take(bytes, stream)) return block;
    const auto last = std::find_if(ring_.rbegin(), ring_.rend(), [](const Piece* piece) { return piece->pins == 0; });
    const auto highest =
        std::find_if(placed_.rbegin(), placed_.rend(), [](const auto& each) { return each.second->pins == 0; });
    if (highest == placed_.rend()) return {};
    drop(last != ring_.rend() ? **last : *highest->second);
  }
}

bool DeviceCache::acquire(Piece& piece, const Execution& execution) {
  if (!piece.is_settled()) ++(piece.block ? counters_.prefetch_hits : counters_.prefetch_misses);
  if (!piece.block) {
    const DeviceBlock block = take_block(piece);
    place(piece, block ? block : make_room(piece.bytes, Stream::kCopy));
    if (!piece.block) return false;
  }
  if (!piece.is_copied()) {
    prefetch(execution);
    copy(piece, true, execution);
  }
  if (const auto own = std::ranges::find(upcoming_, &piece); own != upcoming_.end()) upcoming_.erase(own);
  if (Device::Event& copied = piece.progress.copied) {
    device_->is_done(copied) ? copied.reset() : device_->hold_back(Stream::kCompute, copied);
  }
  piece.was_used = true;
  ++piece.pins;
  return true;
}

void DeviceCache::release(Piece& piece, Device::Event& fence) {
  if (--piece.pins > 0 || piece.stays()) return;
  if (!fence) fence = device_->record(Stream::kCompute);
  drop(piece, fence);
}

void DeviceCache::keep_widened(DeviceWeight& weight, DeviceBlock block, Device::Event filled) {
  place(weight.widened, block);
  weight.widened.progress = {weight.rows, std::move(filled)};
  weight.widened.was_used = true;
}

void DeviceCache::drop(Piece& piece, Device::Event fence) {
  if (!piece.block) return;
  if (!fence && piece.was_used) {
    // A resident's uses are not recorded, and may be on any stream.
    device_->synchronize();
    for (const auto& [offset, each] : placed_) each->was_used = each->pins > 0;
  } else if (!fence) {
    fence = device_->record(Stream::kCopy);
  }
  std::erase(ring_, &piece);
  placed_.erase(piece.block.offset);
  arena_.give_back(piece.block, fence);
  piece.progress = {};
  piece.was_used = piece.is_displaced = false;
}

void DeviceCache::drop(DeviceWeight& weight) {
  for (Piece& piece : weight.pieces) drop(piece);
  drop(weight.widened);
  drop(weight.passing);
}

void DeviceCache::drop_all() {
  while (!placed_.empty()) drop(*placed_.begin()->second);
}

void DeviceCache::remove(DeviceWeight& weight) {
  std::erase_if(upcoming_, [&](const Piece* piece) { return piece->weight == &weight; });
  drop(weight);
}

}  // namespace headrace::detail

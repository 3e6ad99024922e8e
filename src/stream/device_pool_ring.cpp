// Moving pieces onto a device, ahead of their use, and off it again.
#include <algorithm>

#include "stream/device_pool.h"

namespace headrace::detail {
namespace {

using Stream = Device::Stream;

constexpr int kMostUsesAhead = 64;
constexpr std::size_t kMostPiecesAhead = 256;

bool is_predictable(const DeviceWeight& weight) { return weight.layout.use != WeightUse::kRouted; }

}  // namespace

std::optional<Use> DevicePool::next_declared(const Use& after) const {
  for (std::size_t step = 1; step <= places_.size(); ++step) {
    const std::size_t place = (after.weight + step) % places_.size();
    const DeviceWeight* const weight = places_[place];
    if (weight == nullptr || !is_predictable(*weight) || weight->layout.use == WeightUse::kLookup) continue;
    const auto& pieces = weight->pieces;
    if (!std::all_of(pieces.begin(), pieces.end(), std::mem_fn(&Piece::is_settled)))
      return Use{place, 0, pieces.size()};
  }
  return std::nullopt;
}

void DevicePool::foresee(DeviceWeight& weight, std::size_t first, std::size_t end) {
  const auto used = std::span(weight.pieces).subspan(first, end - first);
  if (std::all_of(used.begin(), used.end(), std::mem_fn(&Piece::is_settled))) return;
  std::deque<Piece*> next;
  const auto expect = [&](DeviceWeight& of, const Use& use) {
    for (std::size_t i = use.first; i < std::min(use.end, of.pieces.size()); ++i) {
      if (!of.pieces[i].is_settled()) next.push_back(&of.pieces[i]);
    }
  };
  const Use use{weight.place, first, end};
  places_[weight.place] = &weight;
  expect(weight, use);
  if (is_predictable(weight)) order_.observe(use);
  RecentUses recent = order_.recent();
  for (int ahead = 0; ahead < kMostUsesAhead && next.size() < kMostPiecesAhead; ++ahead) {
    const auto guess = order_.has_seen_past(recent.last) ? order_.predict(recent) : next_declared(recent.last);
    if (!guess || *guess == use) break;
    recent = recent.then(*guess);
    if (places_[guess->weight] != nullptr) expect(*places_[guess->weight], *guess);
  }
  upcoming_ = std::move(next);
  // What a wrong guess left behind must not keep the ring from what is needed sooner.
  const auto near =
      upcoming_.begin() + static_cast<std::ptrdiff_t>(std::min(upcoming_.size(), 2 * ring_.size() + used.size()));
  for (Piece* piece : std::vector(ring_)) {
    if (piece->pins == 0 && std::find(upcoming_.begin(), near, piece) == near) drop(*piece);
  }
}

DeviceBlock DevicePool::take_block(const Piece& piece) {
  return arena_.take(piece.bytes, Stream::kCopy, piece.resident ? std::nullopt : std::optional(split_.ring_bytes));
}

void DevicePool::place(Piece& piece, DeviceBlock block) {
  piece.block = block;
  piece.progress = {piece.first_row};
  if (block && !piece.resident) ring_.push_back(&piece);
}

bool DevicePool::copy(Piece& piece, bool may_wait, const Execution& execution) {
  const auto host = piece.weight->host.lock();
  if (!host || piece.is_copied()) return true;
  const std::int64_t row = piece.progress.row;
  piece.weight->uplink->copy(device_, host, piece.progress, piece.end_row,
                             piece.block.offset + (row - piece.first_row) * host->row_bytes, may_wait, execution);
  stats_.bytes_copied += (piece.progress.row - row) * host->row_bytes;
  return piece.is_copied();
}

void DevicePool::prefetch(const Execution& execution) {
  auto next = upcoming_.begin();
  for (; next != upcoming_.end(); ++next) {
    Piece& piece = **next;
    if (!piece.block) place(piece, take_block(piece));
    if (!piece.block || !copy(piece, false, execution)) break;
  }
  // The host reads on from where the copies have stopped.
  std::vector<std::shared_ptr<WeightState>> hosts;
  std::vector<Pool::Expected> expected;
  for (; next != upcoming_.end() && expected.size() < kMostPiecesAhead; ++next) {
    const Piece& piece = **next;
    auto host = piece.weight->host.lock();
    if (!host || piece.is_copied() || (!hosts.empty() && host->pool != hosts.front()->pool)) continue;
    expected.push_back({host.get(), piece.block ? piece.progress.row : piece.first_row, piece.end_row});
    hosts.push_back(std::move(host));
  }
  if (!hosts.empty()) hosts.front()->pool->expect(expected);
}

// From the ring, the piece that was placed last. Of the residents the highest, so that the gap grows in one piece.
DeviceBlock DevicePool::make_room(std::uint64_t bytes, Stream stream) {
  for (;;) {
    if (const DeviceBlock block = arena_.take(bytes, stream)) return block;
    const auto last = std::find_if(ring_.rbegin(), ring_.rend(), [](const Piece* piece) { return piece->pins == 0; });
    Piece* victim = last == ring_.rend() ? nullptr : *last;
    for (auto each = weights_.begin(); last == ring_.rend() && each != weights_.end(); ++each) {
      for (Piece& piece : each->second.pieces) {
        if (piece.block && piece.pins == 0 && (victim == nullptr || piece.block.offset > victim->block.offset))
          victim = &piece;
      }
    }
    if (victim == nullptr) return {};
    drop(*victim);
  }
}

DeviceBlock DevicePool::take_scratch(std::uint64_t bytes) { return make_room(bytes, Stream::kCompute); }

bool DevicePool::acquire(Piece& piece, const Execution& execution) {
  ++piece.uses;
  used_bytes_ += piece.bytes;
  if (!piece.is_settled()) ++(piece.block ? stats_.prefetch_hits : stats_.prefetch_misses);
  if (!piece.block) {
    const DeviceBlock block = take_block(piece);
    place(piece, block ? block : make_room(piece.bytes, Stream::kCopy));
    if (!piece.block) return false;
  }
  if (!piece.is_copied()) {
    prefetch(execution);
    copy(piece, true, execution);
  }
  if (const auto own = std::find(upcoming_.begin(), upcoming_.end(), &piece); own != upcoming_.end())
    upcoming_.erase(own);
  if (Device::Event& copied = piece.progress.copied) {
    device_->is_done(copied) ? copied.reset() : device_->hold_back(Stream::kCompute, copied);
  }
  piece.was_used = true;
  ++piece.pins;
  return true;
}

void DevicePool::release(Piece& piece, Device::Event& fence) {
  if (--piece.pins > 0 || piece.resident) return;
  if (!fence) fence = device_->record(Stream::kCompute);
  drop(piece, fence);
}

void DevicePool::drop(Piece& piece, Device::Event fence) {
  if (!piece.block) return;
  if (!fence && piece.was_used) {
    // A resident's uses are not recorded, and may be on any stream.
    device_->synchronize();
    for (auto& [host, weight] : weights_) {
      for (Piece& each : weight.pieces) each.was_used = each.pins > 0;
    }
  } else if (!fence) {
    fence = device_->record(Stream::kCopy);
  }
  std::erase(ring_, &piece);
  arena_.give_back(piece.block, fence);
  piece.progress = {};
  piece.was_used = false;
}

}  // namespace headrace::detail

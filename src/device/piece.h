// A device's weights. They are cut into pieces, which are to a device what panels are to the host.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "device/device_arena.h"
#include "device/uplink.h"
#include "plan/lookahead.h"
#include "plan/resident_set.h"
#include "plan/routing.h"

namespace headrace::detail {

struct DeviceWeight;

struct Piece : ResidentSet::Item, PieceLayout {
  bool is_copied() const { return block && progress.row == end_row; }
  // Whether it keeps its block after a use.
  bool stays() const;
  // Whether a use of its rows needs no copy now, and will need none later.
  bool is_settled() const;
  // Some of its rows as a piece that is in no plan, and so never stays.
  Piece part(std::int64_t first, std::int64_t end) const;

  DeviceWeight* weight = nullptr;
  DeviceBlock block;
  Uplink::Progress progress;
  int pins = 0;
  bool is_displaced = false;  // It is a resident that found no gap among the others, and passes through the ring.
  bool was_used = false;      // Since it was copied, with no fence to say when that ended.
};

// The weights that come from one store.
struct DeviceModel {
  Catalog catalog;
  Lookahead lookahead{catalog};
  Routing routing{catalog};
  bool streams_experts = false;
  std::vector<RowRange> likely_experts;  // By the last router's guess, in order, until each is used.
  ResidentSet::Model residency;
  std::shared_ptr<Uplink> uplink;
};

struct DeviceWeight : CatalogEntry {
  DeviceWeight(const std::shared_ptr<WeightState>& source, DeviceModel& owner)
      : CatalogEntry(source->layout), host(source), model(owner) {}

  // Those that hold rows [first_row, end_row), which is not empty.
  std::span<Piece> pieces_of(std::int64_t first_row, std::int64_t end_row) {
    const auto first =
        std::ranges::partition_point(pieces, [&](const Piece& each) { return each.end_row <= first_row; });
    return {first, std::ranges::partition_point(pieces, [&](const Piece& each) { return each.first_row < end_row; })};
  }

  const std::weak_ptr<WeightState> host;
  DeviceModel& model;
  std::vector<Piece> pieces;
  std::uint64_t working_bytes = 0;  // What an operation on it needs beside its pieces.

  // Where there is room, a weight that is stored in another format stays on the device in its compute dtype, so that it
  // is widened once. Its pieces then only pass through. `widened` is in no ResidentSet.
  bool stays_widened = false;
  bool is_used_in_other_dtypes = false;
  Piece widened;
  Piece passing;  // A part of one of its pieces, for a lease that has no room for all of that.
};

inline bool Piece::stays() const {
  return this == &weight->widened || (is_resident() && !is_displaced && !weight->stays_widened);
}

inline Piece Piece::part(std::int64_t first, std::int64_t end) const {
  Piece rows;
  static_cast<PieceLayout&>(rows) = with_rows(first, end);
  rows.decoding_bytes = divide_up(decoding_bytes * (end - first), end_row - first_row);
  rows.least_decoding_bytes = least_decoding_bytes;
  rows.weight = weight;
  rows.bytes = rows.stored_bytes();
  return rows;
}

inline bool Piece::is_settled() const { return weight->widened.is_copied() || (stays() && is_copied()); }

}  // namespace headrace::detail

// Products with a device's weights, a part at a time.
#include <algorithm>

#include "device/device_state.h"
#include "headrace/internal/device_operations.h"
#include "stream/read_values.h"
#include "stream/region.h"

namespace headrace::internal {

using detail::Claims;
using detail::DeviceState;
using detail::DeviceWeight;
using detail::Piece;
using detail::StoreAccess;

std::optional<Router> multiply_as_stored(
    DeviceStore& store, const Weight& weight, const View& view, DType dtype, const Execution& execution,
    const std::function<void(const DevicePart&, const std::optional<Widening>&)>& launch) {
  const detail::WeightState& host = *StoreAccess::state(weight);
  const detail::Region region = detail::checked_region(host, view);
  detail::check_values(host, 0, 0, dtype);
  const std::uint64_t wide_row_bytes = host.columns * element_bytes(dtype);
  const std::int64_t end_row = region.first_row + region.rows;
  const auto part_at = [&](std::uint64_t offset, std::int64_t row, std::int64_t rows) -> DevicePart {
    offset += region.first_column * element_bytes(dtype);
    return {offset, rows, region.columns, host.columns, row - region.first_row, region.orientation};
  };

  DeviceState& state = DeviceState::of(store);
  const std::lock_guard lock(state.mutex);
  DeviceWeight& placed = state.plan.adopt(StoreAccess::state(weight));
  prepare(state, placed, dtype, execution);
  state.plan.foresee(placed, region.first_row, end_row, UseKind::kProduct);

  const auto multiply_piece = [&](Piece& piece, std::int64_t begin, std::int64_t stop) {
    const bool widens = piece.format != StorageFormat{dtype};
    const std::int64_t step = widens ? detail::aligned_rows(state.split.scratch_bytes / wide_row_bytes) : region.rows;
    const std::uint64_t scratch_bytes = widens ? std::min(step, stop - begin) * wide_row_bytes : 0;
    with_room(state, host.layout, scratch_bytes, [&] {
      Claims claims(state, execution);
      const auto scratch = widens ? claims.scratch(scratch_bytes) : 0;
      const auto decoding = claims.decoding_scratch(piece, begin, std::min(stop, begin + step));
      if (!scratch || !decoding || !claims.piece(piece)) return false;
      for (std::int64_t row = begin; row < stop; row += step) {
        const std::int64_t end = std::min(stop, row + step);
        if (piece.is_packed()) {
          decode_rows(state, piece, row, end, *scratch, dtype, *decoding);
          launch(part_at(*scratch, row, end - row), std::nullopt);
          continue;
        }
        const DeviceRows rows = rows_of(piece, row, end);
        launch(part_at(widens ? *scratch : rows.offset, row, rows.rows),
               widens ? std::optional(Widening{rows, *scratch}) : std::nullopt);
      }
      claims.release();
      return true;
    });
  };
  for (std::int64_t row = region.first_row, stop = 0; row < end_row; row = stop) {
    stop = end_in_place(placed, dtype, row, end_row);
    if (stop > row) {
      Claims claims(state, execution);
      launch(part_at(claims.in_place(placed, row, stop), row, stop - row), std::nullopt);
    } else {
      Piece& piece = placed.pieces_of(row, row + 1).front();
      stop = std::min(end_row, piece.end_row);
      multiply_piece(piece, row, stop);
    }
    state.cache.prefetch(execution);
  }
  const bool is_whole =
      region.orientation == Orientation::kOutIn && region.rows == host.rows && region.columns == host.columns;
  const std::optional<DeviceWeight*> after = is_whole ? state.plan.router_after(placed) : std::nullopt;
  if (!after) return std::nullopt;
  const auto next = *after == nullptr ? nullptr : (*after)->host.lock();
  return next && can_cast(next->layout.format.dtype, dtype) ? Router{StoreAccess::weight(next)} : Router{};
}

void guess_experts(DeviceStore& store, const Weight& router, std::span<const float> scores,
                   std::span<const float> next_scores, const Execution& execution) {
  DeviceState& state = DeviceState::of(store);
  const std::lock_guard lock(state.mutex);
  DeviceWeight& placed = state.plan.adopt(StoreAccess::state(router));
  if (scores.empty()) return;
  state.plan.guess_experts(placed, scores, next_scores, std::ssize(scores) / placed.rows);
  state.cache.prefetch(execution);
}

void choose_experts(DeviceStore& store, const Weight& weight, std::span<const ValueRange> experts,
                    const Execution& execution) {
  DeviceState& state = DeviceState::of(store);
  const std::lock_guard lock(state.mutex);
  DeviceWeight& placed = state.plan.adopt(StoreAccess::state(weight));
  state.plan.keep_current(placed);
  for (const auto& [first, end] : experts) {
    detail::check_values(*StoreAccess::state(weight), first, end - first, placed.layout.format.dtype);
    if (first < end) placed.model.lookahead.choose({&placed, first / placed.columns, (end - 1) / placed.columns + 1});
  }
  state.plan.foresee_chosen(placed);
  state.cache.prefetch(execution);
}

}  // namespace headrace::internal

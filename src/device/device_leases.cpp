#include "device/device_leases.h"

#include <fmt/format.h>

#include <algorithm>

#include "headrace/error.h"
#include "headrace/internal/device_operations.h"
#include "headrace/text.h"
#include "stream/read_values.h"

namespace headrace::detail {
namespace {

// One lease: the whole rows around its values.
struct Leased {
  DeviceWeight* weight;
  DType dtype;
  std::int64_t first_row;
  std::int64_t end_row;
  std::int64_t skipped;  // Values of the first row.
  bool is_writable;
  std::uint64_t usual_piece_bytes;

  std::span<Piece> pieces() const { return weight->pieces_of(first_row, end_row); }
  bool is_in_place() const { return !is_writable && detail::is_in_place(*weight, dtype, first_row, end_row); }
  // Whether it can be used in the one piece that has it, once that has been copied. A part of a large piece is not,
  // since the rest would count against the operation's room.
  bool is_lent() const {
    const Piece& piece = pieces().front();
    const bool is_all_of_it = first_row == piece.first_row && end_row == piece.end_row;
    return !is_writable && pieces().size() == 1 && piece.format == StorageFormat{dtype} &&
           (is_all_of_it || piece.bytes <= usual_piece_bytes);
  }
  std::uint64_t bytes() const {
    return is_lent() ? pieces().front().bytes : (end_row - first_row) * weight->columns * element_bytes(dtype);
  }
};

Leased leased(DeviceState& state, const LeaseRequest& request) {
  if (request.weight == nullptr) throw ArgumentError("A lease was asked for no weight. Name one.");
  const std::shared_ptr<WeightState>& host = StoreAccess::state(*request.weight);
  const std::int64_t count = request.count == -1 ? host->rows * host->columns - request.first : request.count;
  check_values(*host, request.first, count, request.dtype);
  if (count == 0)
    throw ArgumentError(fmt::format("A lease of {} is empty. Leave it out.", in_quotes(host->layout.name)));
  const std::int64_t columns = host->columns;
  return {&state.plan.adopt(host), request.dtype,    request.first / columns, (request.first + count - 1) / columns + 1,
          request.first % columns, request.writable, state.split.panel_bytes};
}

// Gives a lease that is not in place its values, and returns their offset. `scratch` is for one that is not lent.
std::optional<std::uint64_t> fetch(DeviceState& state, Claims& claims, const Leased& lease, std::uint64_t scratch,
                                   const Execution& execution) {
  DeviceWeight& weight = *lease.weight;
  if (lease.is_lent()) {
    Piece& piece = lease.pieces().front();
    return claims.piece(piece) ? std::optional(rows_of(piece, lease.first_row, lease.end_row).offset) : std::nullopt;
  }
  const bool is_filled = widen_rows(state, weight, lease.first_row, lease.end_row, scratch, lease.dtype, execution);
  return is_filled ? std::optional(scratch) : std::nullopt;
}

// What is in place is claimed first, so that the room for the others is not made at its cost. Scratch comes next, while
// the gaps are largest.
bool try_leases(DeviceState& state, std::span<const Leased> leases, const Execution& execution,
                const std::function<void(std::vector<std::uint64_t>)>& launch) {
  Claims claims(state, execution);
  std::vector<std::uint64_t> offsets(leases.size());
  std::vector<bool> is_in_place(leases.size());
  for (std::size_t i = 0; i < leases.size(); ++i) {
    const Leased& lease = leases[i];
    is_in_place[i] = lease.is_in_place();
    if (is_in_place[i]) offsets[i] = claims.in_place(*lease.weight, lease.first_row, lease.end_row);
  }
  for (std::size_t i = 0; i < leases.size(); ++i) {
    const auto scratch = is_in_place[i] || leases[i].is_lent() ? offsets[i] : claims.scratch(leases[i].bytes());
    if (!scratch) return false;
    offsets[i] = *scratch;
  }
  for (std::size_t i = 0; i < leases.size(); ++i) {
    const Leased& lease = leases[i];
    state.plan.foresee(*lease.weight, lease.first_row, lease.end_row, UseKind::kLease);
    const auto offset = is_in_place[i] ? offsets[i] : fetch(state, claims, lease, offsets[i], execution);
    if (!offset) return false;
    offsets[i] = *offset + lease.skipped * element_bytes(lease.dtype);
  }
  launch(std::move(offsets));
  claims.release();
  return true;
}

}  // namespace

void with_leases(DeviceState& state, std::span<const LeaseRequest> requests, const Execution& execution,
                 const std::function<void(std::vector<std::uint64_t>)>& launch) {
  std::vector<Leased> leases;
  std::uint64_t total_bytes = 0;
  for (const LeaseRequest& request : requests) {
    total_bytes += round_up(leases.emplace_back(leased(state, request)).bytes(), DeviceArena::kAlignment);
  }
  for (const Leased& lease : leases) prepare(state, *lease.weight, lease.dtype, execution);
  with_room(state, std::ranges::max_element(leases, {}, &Leased::bytes)->weight->layout, total_bytes,
            [&] { return try_leases(state, leases, execution, launch); });
  state.cache.prefetch(execution);
}

}  // namespace headrace::detail

namespace headrace::internal {

using detail::DeviceState;
using detail::DeviceWeight;

bool with_residents(DeviceStore& store, std::span<const WholeWeight> weights,
                    const std::function<void(std::span<const std::uint64_t>)>& launch) {
  DeviceState& state = DeviceState::of(store);
  const std::unique_lock lock(state.mutex, std::try_to_lock);
  if (!lock) return false;
  std::vector<DeviceWeight*> placed;
  for (const auto& [weight, dtype] : weights) {
    DeviceWeight* const each = placed.emplace_back(state.plan.find(detail::StoreAccess::state(weight)));
    if (each == nullptr || each->rows == 0 || !state.plan.is_current(*each) || state.plan.router_after(*each) ||
        !is_in_place(*each, dtype, 0, each->rows)) {
      return false;
    }
  }
  const Execution unused;
  detail::Claims claims(state, unused);
  std::vector<std::uint64_t> offsets;
  for (DeviceWeight* weight : placed) {
    weight->model.lookahead.observe({weight, 0, weight->rows}, UseKind::kLease, false);
    offsets.push_back(claims.in_place(*weight, 0, weight->rows));
  }
  launch(offsets);
  return true;
}

bool with_whole_weights(DeviceStore& store, std::span<const WholeWeight> weights, const Execution& execution,
                        const std::function<void(std::span<const std::uint64_t>)>& launch) {
  DeviceState& state = DeviceState::of(store);
  const std::lock_guard lock(state.mutex);
  std::vector<LeaseRequest> requests;
  for (const auto& [weight, dtype] : weights) {
    DeviceWeight& placed = state.plan.adopt(detail::StoreAccess::state(weight));
    if (placed.pieces.empty()) return false;
    prepare(state, placed, dtype, execution);
    if (placed.layout.use == WeightUse::kRouted) return with_residents(store, weights, launch);
    const detail::Piece& piece = placed.pieces.front();
    const std::uint64_t wide_bytes = placed.rows * placed.columns * element_bytes(dtype);
    const bool is_usable =
        piece.is_packed() ? wide_bytes <= state.split.scratch_bytes : piece.format == StorageFormat{dtype};
    const bool is_one_launch = (placed.pieces.size() == 1 && is_usable) || is_in_place(placed, dtype, 0, placed.rows);
    const bool comes_twice = std::ranges::any_of(requests, [&placed](const LeaseRequest& each) {
      return detail::StoreAccess::state(*each.weight) == placed.host.lock();
    });
    if (!is_one_launch || comes_twice || state.plan.router_after(placed)) return false;
    requests.push_back({&weight, dtype});
  }
  detail::with_leases(state, requests, execution, [&](const std::vector<std::uint64_t>& offsets) { launch(offsets); });
  return true;
}

void settle(DeviceStore& store, const Weight& weight, DType dtype, const Execution& execution) {
  DeviceState& state = DeviceState::of(store);
  const std::lock_guard lock(state.mutex);
  DeviceWeight& placed = state.plan.adopt(detail::StoreAccess::state(weight));
  prepare(state, placed, dtype, execution);
  if (!std::ranges::all_of(placed.pieces, &detail::Piece::stays)) return;
  std::deque<detail::Piece*> missing;
  for (detail::Piece& piece : placed.pieces) {
    if (!piece.is_copied()) missing.push_back(&piece);
  }
  if (missing.empty()) return;
  state.cache.expect(std::move(missing), 0);
  state.cache.load_expected(execution);
}

}  // namespace headrace::internal

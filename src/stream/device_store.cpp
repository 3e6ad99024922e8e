// Operations on a device's weights.
#include <fmt/format.h>

#include <algorithm>

#include "headrace/error.h"
#include "headrace/text.h"
#include "stream/device_pool.h"
#include "stream/read_values.h"
#include "stream/region.h"

namespace headrace {
namespace {

using detail::DeviceBlock;
using detail::DevicePool;
using detail::DeviceWeight;
using detail::Piece;
using detail::WeightState;

// What a launch works on. It is given back behind one fence, however the launch ends.
class Claims {
 public:
  Claims(DevicePool& pool, const Execution& execution) : pool_(pool), execution_(execution) {}
  Claims(const Claims&) = delete;
  ~Claims() {
    try {
      release();
    } catch (
        const std::exception&) {  // NOLINT(bugprone-empty-catch): the device has failed, and that is on its way up.
    }
  }

  bool piece(Piece& piece) {
    if (!pool_.acquire(piece, execution_)) return false;
    pieces_.push_back(&piece);
    return true;
  }
  std::optional<std::uint64_t> scratch(std::uint64_t bytes) {
    const DeviceBlock block = pool_.take_scratch(bytes);
    return block ? std::optional(blocks_.emplace_back(block).offset) : std::nullopt;
  }
  void release() {
    Device::Event fence;
    if (!blocks_.empty()) fence = pool_.device().record(Device::Stream::kCompute);
    for (DeviceBlock& block : std::exchange(blocks_, {})) pool_.arena().give_back(block, fence);
    for (Piece* piece : std::exchange(pieces_, {})) pool_.release(*piece, fence);
  }

 private:
  DevicePool& pool_;
  const Execution& execution_;
  std::vector<Piece*> pieces_;
  std::vector<DeviceBlock> blocks_;
};

DeviceRows rows_of(const WeightState& host, const Piece& piece, std::int64_t first_row, std::int64_t end_row) {
  return {piece.block.offset + (first_row - piece.first_row) * host.row_bytes, host.layout.format, end_row - first_row,
          host.columns};
}

// Runs `attempt`, and if what is in place leaves it no gap, once more on an empty arena.
void with_room(DevicePool& pool, const WeightLayout& layout, std::uint64_t leased_bytes,
               const std::function<bool()>& attempt) {
  pool.check_fit(layout, leased_bytes);
  if (attempt()) return;
  pool.start_afresh(2 * leased_bytes + stored_bytes(layout.format, layout.shape) + kLeastBudget);
  if (attempt()) return;
  const std::uint64_t budget_bytes = pool.stats().budget_bytes;
  throw_budget_error(budget_bytes, layout.name, budget_bytes + budget_bytes / 8);
}

// One lease: the whole rows around its values.
struct Leased {
  WeightState* host;
  DeviceWeight* weight;
  DType dtype;
  std::int64_t first_row;
  std::int64_t end_row;
  std::int64_t skipped;  // Values of the first row.
  bool is_lent;

  std::size_t first_piece() const { return weight->piece_of(first_row); }
  std::size_t end_piece() const { return weight->piece_of(end_row - 1) + 1; }
  std::uint64_t wide_row_bytes() const { return host->columns * element_bytes(dtype); }
  std::uint64_t bytes() const {
    return is_lent ? weight->pieces[first_piece()].bytes : (end_row - first_row) * wide_row_bytes();
  }
};

bool fill(DevicePool& pool, const Leased& lease, std::uint64_t offset, const Execution& execution) {
  for (std::size_t i = lease.first_piece(); i < lease.end_piece(); ++i) {
    Piece& piece = lease.weight->pieces[i];
    Claims claims(pool, execution);
    if (!claims.piece(piece)) return false;
    const std::int64_t row = std::max(lease.first_row, piece.first_row);
    pool.device().start_widening(rows_of(*lease.host, piece, row, std::min(lease.end_row, piece.end_row)),
                                 offset + (row - lease.first_row) * lease.wide_row_bytes(), lease.dtype);
    claims.release();
    pool.prefetch(execution);
  }
  return true;
}

}  // namespace

DeviceStore::DeviceStore(std::shared_ptr<Device> device, std::uint64_t budget_bytes) {
  if (!device) throw ArgumentError("A DeviceStore needs a device. Pass one.");
  pool_ = std::make_shared<DevicePool>(std::move(device), budget_bytes);
}

void DeviceStore::add(const Weight& weight) {
  const std::lock_guard lock(pool_->mutex);
  pool_->adopt(weight.state_);
}

void DeviceStore::load_resident(const Execution& execution) {
  const std::lock_guard lock(pool_->mutex);
  pool_->load_resident(execution);
}

DeviceStats DeviceStore::stats() const {
  const std::lock_guard lock(pool_->mutex);
  return pool_->stats();
}

void DeviceStore::multiply(const Weight& weight, const View& view, DType dtype, const Execution& execution,
                           const std::function<void(const DevicePart&)>& launch) {
  const WeightState& host = *weight.state_;
  const detail::Region region = detail::checked_region(host, view);
  detail::check_values(host, 0, 0, dtype);
  const bool widens = host.layout.format != StorageFormat{dtype};
  const std::uint64_t wide_row_bytes = host.columns * element_bytes(dtype);
  const std::int64_t end_row = region.first_row + region.rows;

  const std::lock_guard lock(pool_->mutex);
  DeviceWeight& placed = pool_->adopt(weight.state_);
  pool_->keep_plan_current();
  const auto step = widens ? std::max<std::int64_t>(1, pool_->scratch_bytes() / wide_row_bytes) : region.rows;
  const std::size_t first = placed.piece_of(region.first_row);
  const std::size_t end = placed.piece_of(end_row - 1) + 1;
  pool_->foresee(placed, first, end);
  for (Piece& piece : std::span(placed.pieces).subspan(first, end - first)) {
    const std::int64_t begin = std::max(region.first_row, piece.first_row);
    const std::int64_t stop = std::min(end_row, piece.end_row);
    const std::uint64_t scratch_bytes = widens ? std::min(step, stop - begin) * wide_row_bytes : 0;
    with_room(*pool_, host.layout, scratch_bytes, [&] {
      Claims claims(*pool_, execution);
      const auto scratch = widens ? claims.scratch(scratch_bytes) : 0;
      if (!scratch || !claims.piece(piece)) return false;
      for (std::int64_t row = begin; row < stop; row += step) {
        const DeviceRows rows = rows_of(host, piece, row, std::min(stop, row + step));
        if (widens) pool_->device().start_widening(rows, *scratch, dtype);
        launch({(widens ? *scratch : rows.offset) + region.first_column * element_bytes(dtype), rows.rows,
                region.columns, host.columns, row - region.first_row, region.orientation});
      }
      claims.release();
      return true;
    });
    pool_->prefetch(execution);
  }
}

void DeviceStore::with_leases(std::span<const LeaseRequest> requests, const Execution& execution,
                              const std::function<void(std::vector<std::uint64_t>)>& launch) {
  if (requests.empty()) return launch({});
  const std::lock_guard lock(pool_->mutex);
  std::vector<Leased> leases;
  std::uint64_t total_bytes = 0;
  for (const LeaseRequest& request : requests) {
    if (request.weight == nullptr) throw ArgumentError("A lease was asked for no weight. Name one.");
    WeightState& host = *request.weight->state_;
    const std::int64_t count = request.count == -1 ? host.rows * host.columns - request.first : request.count;
    detail::check_values(host, request.first, count, request.dtype);
    if (count == 0)
      throw ArgumentError(fmt::format("A lease of {} is empty. Leave it out.", in_quotes(host.layout.name)));
    Leased& lease = leases.emplace_back(
        Leased{&host, &pool_->adopt(request.weight->state_), request.dtype, request.first / host.columns,
               (request.first + count - 1) / host.columns + 1, request.first % host.columns});
    lease.is_lent = !request.writable && host.layout.format == StorageFormat{request.dtype} &&
                    lease.first_piece() + 1 == lease.end_piece();
    total_bytes += round_up(lease.bytes(), detail::DeviceArena::kAlignment);
  }
  pool_->keep_plan_current();
  const auto largest =
      std::max_element(leases.begin(), leases.end(), [](auto& a, auto& b) { return a.bytes() < b.bytes(); });
  with_room(*pool_, largest->host->layout, total_bytes, [&] {
    Claims claims(*pool_, execution);
    std::vector<std::uint64_t> offsets;
    for (const Leased& lease : leases) {
      const auto offset = lease.is_lent ? 0 : claims.scratch(lease.bytes());
      if (!offset) return false;
      offsets.push_back(*offset);
    }
    for (std::size_t i = 0; i < leases.size(); ++i) {
      const Leased& lease = leases[i];
      Piece& piece = lease.weight->pieces[lease.first_piece()];
      pool_->foresee(*lease.weight, lease.first_piece(), lease.end_piece());
      if (!(lease.is_lent ? claims.piece(piece) : fill(*pool_, lease, offsets[i], execution))) return false;
      if (lease.is_lent) offsets[i] = rows_of(*lease.host, piece, lease.first_row, lease.end_row).offset;
      offsets[i] += lease.skipped * element_bytes(lease.dtype);
    }
    launch(std::move(offsets));
    claims.release();
    return true;
  });
  pool_->prefetch(execution);
}

}  // namespace headrace

#include "device/device_state.h"

#include <algorithm>

namespace headrace::detail {

Claims::~Claims() {
  try {
    release();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the device has failed, and that is on its way up.
  }
}

bool Claims::pin(Piece& piece) {
  if (!state_.cache.acquire(piece, execution_)) return false;
  pieces_.push_back(&piece);
  return true;
}

bool Claims::piece(Piece& piece) {
  state_.plan.note_use(piece);
  return pin(piece);
}

std::optional<std::uint64_t> Claims::scratch(std::uint64_t bytes) {
  const DeviceBlock block = state_.cache.take_scratch(bytes);
  return block ? std::optional(blocks_.emplace_back(block).offset) : std::nullopt;
}

std::optional<ByteRange> Claims::decoding_scratch(const Piece& piece, std::int64_t first_row, std::int64_t end_row) {
  if (!piece.is_packed()) return ByteRange{};
  const std::uint64_t least = std::max(piece.least_decoding_bytes, DeviceArena::kAlignment);
  // Fewer rows take their share, and what does not shrink with them is no more than the least.
  const std::uint64_t share = divide_up(piece.decoding_bytes, piece.end_row - piece.first_row) * (end_row - first_row);
  const std::uint64_t wanted = std::min({share + least, piece.decoding_bytes, state_.split.scratch_bytes});
  for (const std::uint64_t bytes : {std::max(wanted, least), least}) {
    if (const auto offset = scratch(bytes)) return ByteRange{*offset, bytes};
  }
  return std::nullopt;
}

std::uint64_t Claims::in_place(DeviceWeight& weight, std::int64_t first_row, std::int64_t end_row) {
  const std::span<Piece> pieces = weight.pieces_of(first_row, end_row);
  const bool is_widened = weight.widened.is_copied();
  for (Piece& piece : pieces) {
    // A table keeps its place only while there is room for everything, however often it is looked up.
    if (weight.layout.use != WeightUse::kLookup) state_.plan.note_use(piece);
    if (!is_widened) pin(piece);
  }
  if (!is_widened) return rows_of(pieces.front(), first_row, end_row).offset;
  pin(weight.widened);
  return weight.widened.block.offset + first_row * weight.columns * element_bytes(weight.layout.compute_dtype);
}

DeviceBlock Claims::keep_scratch() {
  const DeviceBlock block = blocks_.back();
  blocks_.pop_back();
  return block;
}

void Claims::release() {
  Device::Event fence;
  if (!blocks_.empty()) fence = state_.cache.device()->record(Device::Stream::kCompute);
  for (DeviceBlock& block : std::exchange(blocks_, {})) state_.cache.arena().give_back(block, fence);
  for (Piece* piece : std::exchange(pieces_, {})) state_.cache.release(*piece, fence);
}

std::int64_t end_in_place(DeviceWeight& weight, DType dtype, std::int64_t first_row, std::int64_t end_row) {
  if (weight.widened.is_copied()) return dtype == weight.layout.compute_dtype ? end_row : first_row;
  const Piece* last = nullptr;
  for (const Piece& piece : weight.pieces_of(first_row, end_row)) {
    if (piece.format != StorageFormat{dtype} || !piece.is_settled()) break;
    if (last != nullptr && piece.block.offset != last->block.offset + last->bytes) break;
    last = &piece;
  }
  return last == nullptr ? first_row : std::min(end_row, last->end_row);
}

DeviceRows rows_of(const Piece& piece, std::int64_t first_row, std::int64_t end_row) {
  return {piece.block.offset + piece.range_of(0, first_row, end_row).offset, piece.format, end_row - first_row,
          piece.columns};
}

void decode_rows(DeviceState& state, const Piece& piece, std::int64_t first_row, std::int64_t end_row,
                 std::uint64_t offset, DType dtype, ByteRange scratch) {
  if (state.cache.decoder()->start_fused(piece.placed_at(piece.block.offset, first_row, end_row), offset, dtype))
    return;
  const DeviceArray values = DeviceArray::dense(offset, dtype, {end_row - first_row, piece.columns});
  for (std::int64_t row = first_row, step = end_row - first_row; row < end_row;) {
    const std::int64_t count = std::min(step, end_row - row);
    DeviceProgram program(scratch.offset);
    piece.format.codec->decode_on_device(program, piece.placed_at(piece.block.offset, row, row + count),
                                         values.slice(0, row - first_row, count));
    if (program.scratch_bytes() > scratch.bytes) {
      step = aligned_rows(count * scratch.bytes / program.scratch_bytes());
      continue;
    }
    state.cache.decoder()->start_steps(program.steps());
    row += count;
  }
}

void with_room(DeviceState& state, const WeightLayout& layout, std::uint64_t leased_bytes,
               const std::function<bool()>& attempt) {
  state.plan.check_fit(layout, leased_bytes);
  if (attempt()) return;
  state.plan.start_afresh(2 * leased_bytes + stored_bytes(layout.format, layout.shape) + kLeastBudget);
  if (attempt()) return;
  const std::uint64_t budget_bytes = state.split.budget_bytes;
  throw_budget_error(budget_bytes, layout.name, budget_bytes + budget_bytes / 8);
}

bool widen_rows(DeviceState& state, DeviceWeight& weight, std::int64_t first_row, std::int64_t end_row,
                std::uint64_t offset, DType dtype, const Execution& execution) {
  const std::uint64_t wide_row_bytes = weight.columns * element_bytes(dtype);
  const auto widen = [&](Piece& piece, std::int64_t row, std::int64_t stop) {
    Claims claims(state, execution);
    const std::optional<ByteRange> scratch = claims.decoding_scratch(piece, row, stop);
    if (!scratch || !claims.pin(piece)) return false;
    const std::uint64_t target = offset + (row - first_row) * wide_row_bytes;
    if (piece.is_packed()) {
      decode_rows(state, piece, row, stop, target, dtype, *scratch);
    } else {
      state.cache.device()->start_widening(rows_of(piece, row, stop), target, dtype);
    }
    claims.release();
    return true;
  };
  for (Piece& piece : weight.pieces_of(first_row, end_row)) {
    const std::int64_t begin = std::max(first_row, piece.first_row);
    const std::int64_t stop = std::min(end_row, piece.end_row);
    state.plan.note_use(piece);
    if (!widen(piece, begin, stop)) {
      // Leases of nearly all the budget leave room only for the usual size, so a larger piece passes in parts.
      const auto step = static_cast<std::int64_t>(rows_in_piece(state.split, piece));
      for (std::int64_t row = begin; row < stop; row += step) {
        state.cache.drop(weight.passing);  // A copy that failed has left it in place.
        weight.passing = piece.part(row, std::min(stop, row + step));
        if (!widen(weight.passing, row, weight.passing.end_row)) return false;
      }
    }
    state.cache.prefetch(execution);
  }
  return true;
}

void prepare(DeviceState& state, DeviceWeight& weight, DType dtype, const Execution& execution) {
  state.plan.note_dtype(weight, dtype);
  state.plan.keep_current(weight);
  if (!weight.stays_widened || weight.widened.is_copied()) return;
  Claims claims(state, execution);
  const std::optional<std::uint64_t> offset = claims.scratch(weight.widened.bytes);
  state.plan.foresee(weight, 0, weight.rows, UseKind::kLease);
  // Without room, the operation widens what it needs as it goes.
  if (!offset || !widen_rows(state, weight, 0, weight.rows, *offset, dtype, execution)) return;
  Device::Event filled = state.cache.device()->record(Device::Stream::kCompute);
  state.cache.keep_widened(weight, claims.keep_scratch(), std::move(filled));
}

}  // namespace headrace::detail

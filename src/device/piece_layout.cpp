#include "device/piece_layout.h"

#include <algorithm>
#include <optional>

#include "plan/catalog.h"

namespace headrace::detail {
namespace {

// A plane may be read as any dtype.
constexpr std::uint64_t kPlaneAlignment = 16;

std::int64_t row_alignment(std::uint64_t most_rows) {
  if (most_rows >= 1024) return 256;
  if (most_rows >= 64) return 64;
  return most_rows >= 8 ? 8 : 1;
}

// What a piece may take beyond its rows' share: the planes that all rows need, and whole blocks at both its ends.
std::uint64_t margin_bytes(StorageFormat format, std::int64_t columns) {
  const Encoding& encoding = encoding_of(format);
  if (encoding.is_row_by_row()) return 0;
  return 2 * PieceLayout{format, columns, 0, 1}.stored_bytes() - encoding.shared_bytes(columns);
}

// A piece grows beyond the usual size where its margin would otherwise be most of it.
std::uint64_t most_piece_bytes(const BudgetSplit& split, StorageFormat format, std::int64_t columns) {
  return std::max(split.panel_bytes, 2 * margin_bytes(format, columns));
}

// None if the codec has no steps for a device.
std::optional<std::uint64_t> scratch_for(const PlacedRows& rows) {
  DeviceProgram program(0);
  const DeviceArray values = DeviceArray::dense(0, DType::kF32, {rows.rows, rows.columns});
  return rows.codec->decode_on_device(program, rows, values) ? std::optional(program.scratch_bytes()) : std::nullopt;
}

PlacedRows fewest_rows(StorageFormat format, std::int64_t columns) {
  return {format.codec, {}, columns, 0, encoding_of(format).planes[0].block_rows};
}

StorageFormat format_on_device(const WeightState& weight, StorageFormat stored, const BudgetSplit& split,
                               bool can_decode) {
  const bool is_quantized = weight.layout.format.codec != nullptr;
  if (stored.codec == nullptr) return is_quantized ? stored : weight.layout.format;
  const auto scratch = can_decode ? scratch_for(fewest_rows(stored, weight.columns)) : std::nullopt;
  if (scratch && *scratch <= split.scratch_bytes &&
      most_piece_bytes(split, stored, weight.columns) <= split.ring_bytes / 3) {
    return stored;
  }
  return is_quantized ? StorageFormat{weight.layout.compute_dtype} : weight.layout.format;
}

// The longest runs of rows that could each be one piece. Each part of a record has grids of its own.
std::vector<PieceLayout> runs_of(const WeightState& weight, const BudgetSplit& split, bool can_decode) {
  std::vector<PieceLayout> runs;
  StorageFormat stored;
  for (const auto& panel : weight.panels) {
    const bool is_as_before = std::exchange(stored, panel->format) == panel->format && !runs.empty();
    const StorageFormat format =
        is_as_before ? runs.back().format : format_on_device(weight, stored, split, can_decode);
    // Such a panel has had its home from the start, so reading that needs no lock.
    const bool has_grids = !encoding_of(format).is_row_by_row();
    const std::int64_t first_in_grid = has_grids ? panel->home.first_row() : 0;
    if (runs.empty() || runs.back().format != format || (has_grids && first_in_grid == 0)) {
      runs.push_back({format, weight.columns, panel->first_row, 0, first_in_grid});
    }
    runs.back().end_row = panel->end_row();
  }
  return runs;
}

// The rows of a run, or of one expert in it, are cut into aligned pieces of about equal size.
std::int64_t end_of_piece(const BudgetSplit& split, const WeightState& weight, const PieceLayout& run,
                          std::int64_t row) {
  const WeightLayout& layout = weight.layout;
  const bool has_experts = layout.use == WeightUse::kRouted && is_stack(layout);
  const std::int64_t matrix_rows = has_experts ? weight.rows / layout.shape[0] : weight.rows;
  const std::int64_t rows_left = std::min(matrix_rows - row % matrix_rows, run.end_row - row);
  // Each cut costs the host several calls and slows a product, so a matrix has few: its pieces are twice the usual
  // size, or four times if that leaves it whole.
  const auto rows_of_matrix = [&](std::uint64_t times) {
    return rows_in_piece(split, run, layout.use == WeightUse::kWhole ? 1 : times);
  };
  const std::uint64_t room = rows_of_matrix(2);
  if (std::cmp_less_equal(rows_left, row % matrix_rows == 0 ? rows_of_matrix(4) : room)) return row + rows_left;
  const std::uint64_t count = divide_up(rows_left, aligned_rows(room));
  return row + static_cast<std::int64_t>(round_up(divide_up(rows_left, count), row_alignment(room)));
}

}  // namespace

ByteRange PieceLayout::range_of(std::size_t plane, std::int64_t first, std::int64_t end) const {
  const std::vector<Plane>& planes = encoding_of(format).planes;
  const auto all_of = [&](std::size_t each) {
    return planes[each].bytes_of(first_in_grid, end_row - first_row, columns);
  };
  ByteRange range = planes[plane].bytes_of(first_in_grid + first - first_row, end - first, columns);
  range.offset -= all_of(plane).offset;
  for (std::size_t before = 0; before < plane; ++before)
    range.offset += round_up(all_of(before).bytes, kPlaneAlignment);
  return range;
}

std::uint64_t PieceLayout::stored_bytes() const {
  const ByteRange last = range_of(encoding_of(format).planes.size() - 1, first_row, end_row);
  return last.offset + last.bytes;
}

PlacedRows PieceLayout::placed_at(std::uint64_t offset, std::int64_t first, std::int64_t end) const {
  PlacedRows rows{format.codec, {}, columns, first_in_grid + first - first_row, end - first};
  for (std::size_t plane = 0; plane < encoding_of(format).planes.size(); ++plane) {
    rows.planes[plane] = offset + range_of(plane, first, end).offset;
  }
  return rows;
}

std::uint64_t rows_in_piece(const BudgetSplit& split, const PieceLayout& like, std::uint64_t times) {
  const std::uint64_t bytes = std::max(most_piece_bytes(split, like.format, like.columns), times * split.panel_bytes);
  const std::uint64_t row_bytes = std::max<std::uint64_t>(stored_row_bytes(like.format, like.columns), 1);
  return std::max<std::uint64_t>((bytes - margin_bytes(like.format, like.columns)) / row_bytes, 1);
}

std::int64_t aligned_rows(std::uint64_t most_rows) {
  return static_cast<std::int64_t>(std::max<std::uint64_t>(1, round_down(most_rows, row_alignment(most_rows))));
}

std::vector<PieceLayout> cut_into_pieces(const WeightState& weight, const BudgetSplit& split, bool can_decode) {
  std::vector<PieceLayout> pieces;
  for (const PieceLayout& run : runs_of(weight, split, can_decode)) {
    const std::uint64_t least = run.is_packed() ? scratch_for(fewest_rows(run.format, run.columns)).value_or(0) : 0;
    for (std::int64_t row = run.first_row; row < run.end_row; row = pieces.back().end_row) {
      PieceLayout piece = run.with_rows(row, end_of_piece(split, weight, run, row));
      if (piece.is_packed()) {
        piece.decoding_bytes = scratch_for(piece.placed_at(0, row, piece.end_row)).value_or(0);
        piece.least_decoding_bytes = least;
      }
      pieces.push_back(piece);
    }
  }
  return pieces;
}

}  // namespace headrace::detail

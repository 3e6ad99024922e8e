// How a weight is cut into pieces for a device, and where each piece's bytes lie there. All are pure functions.
#pragma once

#include <vector>

#include "headrace/internal/codec.h"
#include "plan/budget.h"
#include "stream/weight_state.h"

namespace headrace::detail {

// Some rows in one format. Its planes lie one after another, each with the grid rows that these rows need.
struct PieceLayout {
  // Whether the rows cross as they are stored in a format with a codec, and the device decodes them.
  bool is_packed() const { return format.codec != nullptr; }
  std::uint64_t stored_bytes() const;
  // Some of its rows, with no sizes for decoding yet.
  PieceLayout with_rows(std::int64_t first, std::int64_t end) const {
    return {format, columns, first, end, first_in_grid + first - first_row};
  }
  // Where a plane's bytes for the weight's rows [first, end) lie, from the start of the piece.
  ByteRange range_of(std::size_t plane, std::int64_t first, std::int64_t end) const;
  // Those rows of a packed piece that lies at `offset`.
  PlacedRows placed_at(std::uint64_t offset, std::int64_t first, std::int64_t end) const;

  StorageFormat format;
  std::int64_t columns = 0;
  std::int64_t first_row = 0;
  std::int64_t end_row = 0;
  std::int64_t first_in_grid = 0;  // The number of its first row, counted from where the planes' grids begin.
  // For a packed piece: the scratch that decoding all its rows at once takes, and what is enough for any one row.
  std::uint64_t decoding_bytes = 0;
  std::uint64_t least_decoding_bytes = 0;
};

// How many such rows fit in a piece of so many times the usual size. It is at least one.
std::uint64_t rows_in_piece(const BudgetSplit& split, const PieceLayout& like, std::uint64_t times = 1);

// The most rows, up to `most_rows` and at least one, that make a fast product. Tensor cores need a matrix's sizes to be
// multiples of 8, and work in tiles of up to 256 rows.
std::int64_t aligned_rows(std::uint64_t most_rows);

// Quantized rows stay packed if the device `can_decode` and the budget has room for that. Otherwise the host decodes
// them as it sends them.
std::vector<PieceLayout> cut_into_pieces(const WeightState& weight, const BudgetSplit& split, bool can_decode);

}  // namespace headrace::detail

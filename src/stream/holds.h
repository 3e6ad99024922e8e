// A store as the tier below a device, which knows the order and whose copies outlast the calls that start them.
#pragma once

#include <optional>
#include <span>

#include "stream/store_state.h"

namespace headrace::detail {

// Rows that stay in the budget's memory until they are released.
struct Hold {
  EncodedRows rows;
  std::uint64_t bytes = 0;
  Panel* pinned = nullptr;
  Block copy;                    // Where the rows did not lie in the budget's memory in that format.
  std::uint64_t ring_bytes = 0;  // How much of the ring it keeps from other use.
};

// Holds the first of these rows, up to a panel's worth. `format` is their panel's, or one that is stored row by row.
// Unless it may wait, it does so only if they are at hand.
std::optional<Hold> hold_rows(WeightState& weight, StorageFormat format, std::int64_t first_row, std::int64_t end_row,
                              bool may_wait, const Execution& execution);
void release_hold(WeightState& weight, Hold& hold);

// Reads rows of the store's weights ahead, in place of its own guess.
void expect_rows(StoreState& store, std::span<const RowRange> upcoming);

// How far ahead it needs to be told of them, in bytes. There is no limit while it has to read some rows on every pass.
std::uint64_t bytes_to_expect(StoreState& store);

// Rows that stay on a device need not stay in the store.
void set_on_device(WeightState& weight, std::int64_t first_row, std::int64_t end_row, bool is_there);

}  // namespace headrace::detail

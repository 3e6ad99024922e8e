// The inside of a DeviceStore, and what all its operations share.
#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "device/device_plan.h"

namespace headrace::detail {

struct DeviceState {
  DeviceState(std::shared_ptr<Device> device, std::uint64_t budget_bytes)
      : split(split_for_device(budget_bytes)), cache(std::move(device), split.ring_bytes), plan(split, cache) {}

  static DeviceState& of(const DeviceStore& store) { return *store.state_; }

  // A call that is made inside an operation may add a weight.
  std::recursive_mutex mutex;
  const BudgetSplit split;
  DeviceCache cache;
  DevicePlan plan;
};

// What a launch works on. It is given back behind one fence, however the launch ends.
class Claims {
 public:
  Claims(DeviceState& state, const Execution& execution) : state_(state), execution_(execution) {}
  Claims(const Claims&) = delete;
  ~Claims();

  // False or nothing if there is no room.
  bool piece(Piece& piece);
  bool pin(Piece& piece);  // Unlike `piece`, it tells the plan of no use.
  std::optional<std::uint64_t> scratch(std::uint64_t bytes);
  // The same for decoding these rows of a piece: the scratch for all at once, or for fewer if room is short. It is
  // empty for a piece that is not packed.
  std::optional<ByteRange> decoding_scratch(const Piece& piece, std::int64_t first_row, std::int64_t end_row);
  // Claims rows that `is_in_place`, and returns the offset of the first.
  std::uint64_t in_place(DeviceWeight& weight, std::int64_t first_row, std::int64_t end_row);
  // Hands the caller the scratch that was taken last.
  DeviceBlock keep_scratch();
  void release();

 private:
  DeviceState& state_;
  const Execution& execution_;
  std::vector<Piece*> pieces_;
  std::vector<DeviceBlock> blocks_;
};

// The end of the rows from `first_row` on, up to `end_row`, that rest on the device in one block and in `dtype`.
std::int64_t end_in_place(DeviceWeight& weight, DType dtype, std::int64_t first_row, std::int64_t end_row);
inline bool is_in_place(DeviceWeight& weight, DType dtype, std::int64_t first_row, std::int64_t end_row) {
  return end_in_place(weight, dtype, first_row, end_row) == end_row;
}

// These are among the rows of a piece that has a block and is not packed.
DeviceRows rows_of(const Piece& piece, std::int64_t first_row, std::int64_t end_row);

// Queues the decoding of these rows of a packed piece to `offset`, as many at a time as `scratch` allows.
void decode_rows(DeviceState& state, const Piece& piece, std::int64_t first_row, std::int64_t end_row,
                 std::uint64_t offset, DType dtype, ByteRange scratch);

// Runs `attempt`, and if what is in place leaves it no gap, once more on an empty arena.
void with_room(DeviceState& state, const WeightLayout& layout, std::uint64_t leased_bytes,
               const std::function<bool()>& attempt);

// Queues the widening of these rows to `offset`, a piece at a time. False if there is no room for a piece.
bool widen_rows(DeviceState& state, DeviceWeight& weight, std::int64_t first_row, std::int64_t end_row,
                std::uint64_t offset, DType dtype, const Execution& execution);

// Call it before a use in `dtype`. It brings the plan up to date, and makes the widened copy that the plan wants.
void prepare(DeviceState& state, DeviceWeight& weight, DType dtype, const Execution& execution);

}  // namespace headrace::detail

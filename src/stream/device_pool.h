// The inside of a DeviceStore. Weights are cut into pieces, which are to a device what panels are to the host.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

#include "plan/use_order.h"
#include "stream/device_arena.h"
#include "stream/uplink.h"

namespace headrace::detail {

struct DeviceWeight;

struct Piece {
  DeviceWeight* weight = nullptr;
  std::int64_t first_row = 0;
  std::int64_t end_row = 0;
  std::uint64_t bytes = 0;

  DeviceBlock block;
  Uplink::Progress progress;
  int pins = 0;
  bool resident = false;  // What the plan wants.
  bool was_used = false;  // Since it was copied, with no fence to say when that ended.
  Coldness coldness = 0;
  std::uint64_t uses = 0;

  bool is_copied() const { return block && progress.row == end_row; }
  bool is_settled() const { return resident && is_copied(); }
};

struct DeviceWeight {
  std::weak_ptr<WeightState> host;
  std::shared_ptr<Uplink> uplink;
  WeightLayout layout;
  std::size_t place = 0;  // In the declared order. An edited weight takes over its namesake's.
  std::vector<Piece> pieces;

  std::size_t piece_of(std::int64_t row) const;
};

// Everything is called with `mutex` held.
class DevicePool {
 public:
  DevicePool(std::shared_ptr<Device> device, std::uint64_t budget_bytes);
  DevicePool(const DevicePool&) = delete;
  ~DevicePool();

  Device& device() { return *device_; }
  DeviceArena& arena() { return arena_; }
  std::uint64_t scratch_bytes() const { return split_.scratch_bytes; }
  DeviceStats stats() const;

  // device_pool.cpp: the weights, and which of their pieces stay.
  DeviceWeight& adopt(const std::shared_ptr<WeightState>& host);
  void keep_plan_current(bool now = false);
  void load_resident(const Execution& execution);
  // Throws BudgetError unless `leased_bytes` fit beside a piece of the weight.
  void check_fit(const WeightLayout& layout, std::uint64_t leased_bytes) const;
  // Drops every piece, and grows the arena if `bytes` need that.
  void start_afresh(std::uint64_t bytes);

  // device_pool_ring.cpp: pieces [first, end) are about to be used, in order.
  void foresee(DeviceWeight& weight, std::size_t first, std::size_t end);
  // Pins the piece, and makes it usable by what is queued on kCompute from now on. False if there is no room.
  bool acquire(Piece& piece, const Execution& execution);
  // `fence` is recorded if it is needed and null.
  void release(Piece& piece, Device::Event& fence);
  // For kCompute, after dropping pieces if it must. Empty if there is no room.
  DeviceBlock take_scratch(std::uint64_t bytes);
  void prefetch(const Execution& execution);

  // A call that is made inside an operation may add a weight.
  std::recursive_mutex mutex;

 private:
  void forget_the_dead();
  void forget(DeviceWeight& weight);
  void judge_coldness();
  void replan();
  void set_resident(Piece& piece, bool resident);

  std::optional<Use> next_declared(const Use& after) const;
  DeviceBlock take_block(const Piece& piece);
  void place(Piece& piece, DeviceBlock block);
  bool copy(Piece& piece, bool may_wait, const Execution& execution);
  DeviceBlock make_room(std::uint64_t bytes, Device::Stream stream);
  void drop(Piece& piece, Device::Event fence = nullptr);

  const std::shared_ptr<Device> device_;
  BudgetSplit split_;
  DeviceArena arena_;
  DeviceStats stats_;

  std::map<std::weak_ptr<WeightState>, DeviceWeight, std::owner_less<>> weights_;
  std::unordered_map<std::string, std::size_t> place_of_name_;
  std::vector<DeviceWeight*> places_;
  std::size_t changes_ = 0;  // Weights added or gone since the last plan.
  std::uint64_t total_bytes_ = 0;
  std::uint64_t used_bytes_ = 0;  // Since coldness was last judged.

  UseOrder order_;
  std::deque<Piece*> upcoming_;
  std::vector<Piece*> ring_;  // Pieces that have a block and are not resident.
};

}  // namespace headrace::detail

// Memory that a budget gives to something other than weights.

#include <algorithm>

#include "base/heap.h"
#include "headrace/error.h"
#include "headrace/internal/budgets.h"
#include "stream/store_state.h"

namespace headrace {
namespace {

using detail::BudgetState;
using detail::Lock;
using detail::StoreAccess;
using detail::StoreState;

constexpr std::uint64_t kPieceBytes = 2 * kHugePageBytes;

// Gives a reservation's memory back when its last copy goes.
struct Reservation {
  explicit Reservation(std::shared_ptr<StoreState> user) : store(std::move(user)) {}
  Reservation(const Reservation&) = delete;
  ~Reservation() {
    BudgetState& budget = store->budget();
    const Lock lock = budget.monitor.lock();
    budget.set_aside(-static_cast<std::int64_t>(bytes));
    budget.memory.give_back(store->owner.account, block);
    budget.monitor.notify();
  }

  std::shared_ptr<StoreState> store;
  std::uint64_t bytes = 0;
  Block block;
};

// Reservations gather just below the ring. Among the residents they would leave gaps too small for any panel.
Block take_below_ring(BudgetState& budget, Lock& lock, detail::Account& account, std::uint64_t bytes) {
  const std::uint64_t floor = minus_or_zero(budget.memory.split().resident_bytes, budget.reserved_bytes());
  if (budget.residents.streams()) budget.cache.vacate(lock, floor);
  if (const Block block = budget.memory.take_below_ring(account, bytes, floor); !block.empty()) return block;
  budget.cache.vacate(lock, floor);
  return budget.memory.take_below_ring(account, bytes, 0);
}

// Small vectors keep a sixteenth of the residents' room, since each would cost a read of its own.
std::uint64_t reservable_bytes(const BudgetSplit& split, std::uint64_t working_bytes) {
  return std::max(minus_or_zero(split.resident_bytes / 16 * 15, working_bytes), split.budget_bytes / 8);
}

// Even a favoured store that would fill the budget leaves some room.
std::uint64_t promised_bytes(const BudgetState& budget, const BudgetSplit& split, std::uint64_t reservable) {
  const std::uint64_t most_favoured = minus_or_zero(reservable, std::max(reservable / 16, 2 * split.panel_bytes));
  return budget.residents.unavailable_bytes() + std::min(budget.residents.favoured_cost(), most_favoured);
}

}  // namespace

Lease reserve_memory(WeightStore& store, std::uint64_t bytes, std::string_view purpose) {
  const auto reservation = std::make_shared<Reservation>(StoreAccess::state(store));
  BudgetState& budget = reservation->store->budget();
  detail::Account& account = reservation->store->owner.account;
  Block& block = reservation->block;
  detail::Interrupts none;
  Lock lock = budget.monitor.lock();
  budget.cache.end_copies(lock, true);
  budget.monitor.wait_for_turn(lock, none);
  if (bytes > budget.memory.arena().size_bytes()) budget.memory.refuse(purpose, budget_needed(bytes, 0));
  budget.set_aside(static_cast<std::int64_t>(reservation->bytes = bytes));
  budget.replan();
  block = take_below_ring(budget, lock, account, bytes);
  const auto attempt = [&] { return !(block = budget.memory.take_low(account, bytes)).empty(); };
  if (block.empty() && !budget.cache.make_room(lock, none, attempt)) {
    budget.memory.refuse(purpose, budget_needed(bytes, 0));
  }
  return {block.first(bytes), reservation};
}

BudgetRoom budget_room(const WeightStore& store) {
  const StoreState& state = *StoreAccess::state(store);
  const BudgetState& budget = state.budget();
  const Lock lock = budget.monitor.lock();
  const std::uint64_t bytes = reservable_bytes(budget.memory.split(), budget.residents.working_bytes(false));
  return {bytes, minus_or_zero(bytes, promised_bytes(budget, budget.memory.split(), bytes)),
          minus_or_zero(bytes, budget.residents.cost_of_all()), state.owner.model.bytes()};
}

std::uint64_t budget_with_room_for(const WeightStore& store, std::uint64_t bytes) {
  const BudgetState& budget = StoreAccess::state(store)->budget();
  const Lock lock = budget.monitor.lock();
  std::uint64_t size = budget.memory.bytes();
  for (;; size += size / 16) {
    const std::uint64_t reservable = reservable_bytes(BudgetSplit(size), budget.residents.working_bytes(false));
    if (reservable >= bytes + promised_bytes(budget, BudgetSplit(size), reservable)) return size;
  }
}

void set_favoured(const WeightStore& store, bool is_favoured) {
  StoreState& state = *StoreAccess::state(store);
  const Lock lock = state.budget().monitor.lock();
  state.budget().residents.set_favoured(state.owner.model, is_favoured);
}

std::uint64_t Allowance::bytes() const { return pieces_.size() * kPieceBytes; }

void Allowance::resize(std::uint64_t bytes) {
  const std::size_t wanted = divide_up(bytes, kPieceBytes);
  // The C library would otherwise keep freed tensors' memory while the budget fills up again.
  if (pieces_.size() > wanted) trim_heap();
  while (pieces_.size() > wanted) pieces_.pop_back();
  BudgetState& budget = StoreAccess::state(store_)->budget();
  while (pieces_.size() < wanted && budget_room(store_).free_bytes >= kPieceBytes) {
    try {
      pieces_.push_back(reserve_memory(store_, kPieceBytes, "activations"));
    } catch (const BudgetError&) {  // Leases are in the way, and less will have to do.
      return;
    }
    const Lock lock = budget.monitor.lock();
    if (budget.uplink.expired()) budget.memory.release_pages(pieces_.back().bytes());
  }
}

}  // namespace headrace

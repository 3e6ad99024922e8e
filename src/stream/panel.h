// A weight as its store sees it.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/weight_store.h"
#include "io/arena.h"
#include "plan/budget.h"

namespace headrace::detail {

class SpillFile;

// A run of whole rows: the unit of reading, keeping and dropping. All but its place in the weight is guarded by the
// pool's mutex.
struct Panel {
  enum class State : std::uint8_t { kAbsent, kQueued, kReading, kReady };

  WeightState* weight = nullptr;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  std::uint64_t bytes = 0;
  bool borrowed = false;  // In its source's own memory: always ready, and outside the budget.

  Extent home;                       // Without a source while the only copy is in `slot`.
  std::shared_ptr<SpillFile> spill;  // Set if `home` is a range of it.

  State state = State::kAbsent;
  Block slot;
  const std::byte* data = nullptr;  // Once it is ready.
  int pins = 0;
  bool spilling = false;
  Transfer transfer = Transfer::kDirect;  // Of the read that is queued.
  std::exception_ptr failure;             // Of the last read.

  bool resident = false;  // What the plan wants, whether or not it has been read yet.
  Coldness coldness = 0;
  std::uint64_t uses = 0;           // Since `coldness` was judged.
  std::int64_t rows_on_device = 0;  // Resident there.

  std::optional<bool> cached;  // What the page cache said when the next use was foreseen.
  bool left_in_cache = false;  // The last read went through the page cache in the hope of finding it there again.
  bool foreseen = false;
  bool chosen = false;            // Among the pool's.
  std::uint64_t last_routed = 0;  // The pool's count of other walks when an expert's walk last came here.

  // It needs no read now, and will need none later.
  bool is_settled() const { return borrowed || (resident && state == State::kReady); }
};

struct WeightState {
  WeightState(std::shared_ptr<Pool> owner, WeightLayout description);
  WeightState(const WeightState&) = delete;
  ~WeightState();

  // The index of the panel that holds a row.
  std::size_t panel_of(std::int64_t row) const;

  const std::shared_ptr<Pool> pool;
  const WeightLayout layout;
  const std::int64_t columns;
  const std::int64_t rows;
  const std::uint64_t row_bytes;
  std::vector<Panel> panels;         // Fixed once the pool has it.
  std::optional<std::size_t> place;  // In the declared order, once the pool has it.
};

}  // namespace headrace::detail

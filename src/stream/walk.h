// An operation's way through rows of a weight. Each step passes one panel to it, or a run of resident ones.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "stream/store_state.h"

namespace headrace::detail {

// Consecutive rows of a weight, usable during one call of a visitor.
struct Rows {
  std::span<const EncodedRows> parts;  // There is only one, unless the walk takes runs.
  std::int64_t first_row = 0;
  int threads = 1;  // How many the visitor may use.
  Block scratch;    // Empty if none was asked for, or none was free.
};
using RowVisitor = std::function<void(const Rows&)>;

struct WalkOptions {
  UseKind kind = UseKind::kCopy;
  // The visitor may be called on several threads at once, with few rows each time. Bytes from the page cache are then
  // used while they are still in the processor's cache.
  bool in_chunks = false;
  bool wants_scratch = false;
  // It may have the visitor run on one thread, and is told how long each step took.
  CoreSharing* cores = nullptr;
  bool is_counted = true;  // Whether the plan counts it as a use. One that comes ahead of its turn is not a new pass.
  // Resident panels that follow each other are passed in one call, up to this size.
  std::uint64_t most_run_bytes = 0;
  // Where to read a panel when there is no other room. A caller that holds leases cannot wait for any.
  Block staging;
};

// It belongs to one thread, and holds no memory between calls.
class Walk {
 public:
  // The rows are [first_row, end_row), and there is at least one. Reading them ahead begins at once.
  Walk(WeightState& weight, std::int64_t first_row, std::int64_t end_row, const WalkOptions& options,
       const Execution& execution);
  Walk(const Walk&) = delete;

  // Passes the rows before `end_row` that it has not passed yet to `visit`, in order.
  void visit_until(std::int64_t end_row, const RowVisitor& visit);

 private:
  void take_steps(std::int64_t end_row, int threads, const RowVisitor& visit);
  void note_use(Panel& panel, std::int64_t row);
  // Returns the block that the operation should read the panel into, or nothing once it is in memory or on its way.
  Block arrange_read(Panel& panel, std::int64_t end_row);
  // These two return the row at which they stopped.
  std::int64_t visit_in_memory(std::int64_t end_row, int threads, const RowVisitor& visit);
  std::int64_t read_and_visit(Block block, std::int64_t end_row, int threads, const RowVisitor& visit);
  void release_step();
  void advance_to(std::int64_t row);

  WeightState& weight_;
  StoreState& store_;
  BudgetState& budget_;
  const WalkOptions options_;
  const int threads_;
  const std::int64_t first_row_;
  const std::int64_t end_row_;
  Interrupts interrupts_;

  std::int64_t row_;         // The first that has not been passed.
  Prefetcher::Claim claim_;  // From that row's panel on.
  bool is_claimed_ = false;  // The prefetcher has the claim, since some of the panels were not settled.
  bool computes_alone_ = false;

  // What the current step holds.
  PanelSpan pinned_;
  std::vector<EncodedRows> parts_;
  Block own_;  // For rows that the operation reads itself.
  Block scratch_;
  double stall_seconds_ = 0;

  Lock lock_;
  Monitor::Task task_;
};

// The whole walk in one call. There may be no rows.
void walk(WeightState& weight, std::int64_t first_row, std::int64_t end_row, const WalkOptions& options,
          const Execution& execution, const RowVisitor& visit);

}  // namespace headrace::detail

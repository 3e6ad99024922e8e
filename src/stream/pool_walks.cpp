// An operation's way through a weight, one panel a step.
#include <algorithm>

#include "base/on_exit.h"
#include "base/parallel.h"
#include "io/timeline_span.h"
#include "stream/pool.h"
#include "stream/sources.h"

namespace headrace::detail {
namespace {

// Fits in a core's second-level cache, and makes the system call's cost negligible.
constexpr std::uint64_t kChunkBytes = 256 * kKiB;

Rows rows_at(const std::byte* data, const WeightState& weight, std::int64_t first_row, std::int64_t end_row) {
  return {stored_rows(data, weight.layout.format, end_row - first_row, weight.columns), first_row};
}

Rows rows_of(const Panel& panel, const std::byte* data, std::int64_t first_row, std::int64_t end_row) {
  return rows_at(data + (first_row - panel.first_row) * panel.weight->row_bytes, *panel.weight, first_row, end_row);
}

Extent extent_of_rows(const Panel& panel, std::int64_t first_row, std::int64_t end_row) {
  const std::uint64_t row_bytes = panel.weight->row_bytes;
  return part_of(panel.home, (first_row - panel.first_row) * row_bytes, (end_row - first_row) * row_bytes);
}

// Each thread copies its share of the rows from the page cache into its share of `block`. With a visitor, it does so
// a chunk at a time into the same place, and visits each.
void copy_from_cache(const Panel& panel, std::int64_t first_row, std::int64_t end_row, Block block, int threads,
                     const RowVisitor* visit) {
  const WeightState& weight = *panel.weight;
  const std::int64_t rows = end_row - first_row;
  const TimelineSpan span(visit != nullptr ? "read and compute" : "read", weight.layout.name, rows * weight.row_bytes);
  // Whole register tiles.
  const auto chunk_rows = static_cast<std::int64_t>(std::max<std::uint64_t>(4, kChunkBytes / weight.row_bytes / 4 * 4));
  const auto parts = static_cast<int>(std::clamp<std::int64_t>(rows / chunk_rows, 1, threads));
  run_in_parallel(parts, [&](int part) {
    const std::int64_t begin = first_row + rows * part / parts;
    const std::int64_t end = first_row + rows * (part + 1) / parts;
    const Block share = block.subspan((begin - first_row) * weight.row_bytes);
    const std::int64_t step = visit != nullptr ? chunk_rows : rows;
    for (std::int64_t row = begin; row < end; row += step) {
      const std::int64_t stop = std::min(end, row + step);
      read_extent(extent_of_rows(panel, row, stop), share, Transfer::kBuffered, 1);
      if (visit != nullptr) (*visit)(rows_at(share.data(), weight, row, stop));
    }
  });
}

// An operation's own read, which it has to wait for.
const std::byte* read_now(const WeightState& weight, const Extent& extent, Block block, Transfer transfer) {
  const TimelineSpan span("read", weight.layout.name, extent.bytes);
  return read_extent(extent, block, transfer, element_bytes(weight.layout.format.dtype));
}

double seconds_since(Interrupts::Clock::time_point start) {
  return std::chrono::duration<double>(Interrupts::Clock::now() - start).count();
}

}  // namespace

// Keeps a walk known to the pool, and gives back what it holds however it ends.
class Pool::ActiveWalk {
 public:
  ActiveWalk(Pool& pool, Lock& lock, Walk& walk) : pool_(pool), lock_(lock), walk_(walk) {
    pool_.walks_.push_back(&walk_);
  }
  ActiveWalk(const ActiveWalk&) = delete;
  ~ActiveWalk() {
    if (!lock_.owns_lock()) lock_.lock();
    pool_.end_step(walk_);
    std::erase(pool_.walks_, &walk_);
  }

 private:
  Pool& pool_;
  Lock& lock_;
  Walk& walk_;
};

void Pool::begin_walk(Lock& lock, Walk& walk, const WalkOptions& options) {
  keep_plan_current();
  const auto panels = std::span(walk.weight.panels).subspan(walk.next, walk.end - walk.next);
  walk.streams = !std::all_of(panels.begin(), panels.end(), std::mem_fn(&Panel::is_settled));
  if (routed_weights_ > 0) follow_expert(walk, options.is_product);
  if (!walk.streams && chosen_.empty()) return;
  foresee({walk.weight.place.value(), walk.next, walk.end});
  prune_ring(lock);
  prefetch();
}

Block Pool::begin_step(Lock& lock, Walk& walk, const WalkOptions& options, Interrupts& interrupts) {
  Panel& panel = walk.weight.panels[walk.next];
  if (!panel.borrowed) {
    wait_for_turn(lock, interrupts);
    ++panel.uses;
    used_bytes_ += panel.bytes;
    if (!panel.is_settled()) ++(panel.foreseen ? stats_.prefetch_hits : stats_.prefetch_misses);
    panel.foreseen = false;
  }
  Block own_read;
  if (panel.state == Panel::State::kAbsent) {
    walk.own = take_slot(panel);
    if (walk.own.empty() && options.staging.empty()) {
      walk.own = take_room(lock, interrupts, walk.weight, slot_bytes(panel.bytes));
    }
    if (panel.state != Panel::State::kAbsent) {  // Another thread fetched it during the wait for room.
      arena_.give_back(walk.own);
    } else if (walk.own.empty()) {
      own_read = options.staging;
    } else if (!panel.resident && is_still_cached(panel)) {
      own_read = walk.own;
    } else {
      start_read(panel, std::exchange(walk.own, {}));
    }
  }
  walk.in_step = true;
  ++steps_;
  if (own_read.empty() && !panel.borrowed) {
    walk.pinned = &panel;
    ++panel.pins;
    await_read(lock, panel, interrupts);
  }
  if (options.wants_scratch) walk.scratch = arena_.take_low(split_.scratch_bytes);
  return own_read;
}

void Pool::await_read(Lock& lock, Panel& panel, Interrupts& interrupts) {
  if (panel.state == Panel::State::kReady) return;
  if (panel.state == Panel::State::kQueued) {
    const auto queued = std::find(queue_.begin(), queue_.end(), &panel);
    std::rotate(queue_.begin(), queued, std::next(queued));
  }
  const TimelineSpan span("stall", panel.weight->layout.name);
  const auto start = Interrupts::Clock::now();
  const OnExit count([&] {
    const double seconds = seconds_since(start);
    stats_.stall_seconds += seconds;
    cores_.note_stall(seconds);
  });
  while (panel.state != Panel::State::kReady) {
    if (panel.state == Panel::State::kAbsent) std::rethrow_exception(panel.failure);
    wait(lock, interrupts);
  }
}

void Pool::end_step(Walk& walk) {
  arena_.give_back(walk.own);
  arena_.give_back(walk.scratch);
  if (!std::exchange(walk.in_step, false)) return;
  --steps_;
  ++walk.next;
  if (Panel* const panel = std::exchange(walk.pinned, nullptr)) {
    const bool droppable = --panel->pins == 0 && panel->state == Panel::State::kReady && panel->home.source;
    if (droppable && !panel->resident && !is_claimed(*panel)) drop(*panel);
  }
  changed_.notify_all();
}

bool Pool::wants_a_free_core() const {
  const Lock lock(mutex_);
  return cores_.wants_a_free_core();
}

void Pool::walk(WeightState& weight, std::int64_t first_row, std::int64_t end_row, const WalkOptions& options,
                const Execution& execution, const RowVisitor& visit) {
  if (first_row >= end_row) return;
  if (options.is_light && execution.threads == 2 && wants_a_free_core()) {
    const Execution alone{1, nullptr, execution.check_interrupt};
    return run_while_others_sleep([&] { walk(weight, first_row, end_row, options, alone, visit); });
  }
  Interrupts interrupts(execution.check_interrupt);
  Walk walk{weight, weight.panel_of(first_row), weight.panel_of(end_row - 1) + 1};
  Lock lock(mutex_);
  const ActiveWalk active(*this, lock, walk);
  begin_walk(lock, walk, options);
  while (walk.next < walk.end) {
    Panel& panel = weight.panels[walk.next];
    const std::int64_t begin = std::max(first_row, panel.first_row);
    const std::int64_t end = std::min(end_row, panel.first_row + panel.rows);
    const Block own_read = begin_step(lock, walk, options, interrupts);
    const bool cached = !own_read.empty() && is_cached(panel);
    const Transfer transfer = own_read.empty() || cached ? Transfer::kBuffered : cache_.choose(panel.bytes, true);
    const bool visited_in_chunks = cached && options.in_chunks;
    if (!own_read.empty()) {
      panel.cached.reset();
      panel.left_in_cache = transfer == Transfer::kBuffered;
      stats_.bytes_read += (end - begin) * weight.row_bytes;
    }
    lock.unlock();

    const auto start = Interrupts::Clock::now();
    Rows rows;
    if (own_read.empty()) {
      rows = rows_of(panel, panel.data, begin, end);
    } else if (cached) {
      copy_from_cache(panel, begin, end, own_read, execution.threads, visited_in_chunks ? &visit : nullptr);
      rows = rows_at(own_read.data(), weight, begin, end);
    } else {
      rows = rows_at(read_now(weight, extent_of_rows(panel, begin, end), own_read, transfer), weight, begin, end);
    }
    rows.threads = execution.threads;
    rows.scratch = walk.scratch;
    if (!visited_in_chunks) {
      const TimelineSpan span("compute", weight.layout.name, (end - begin) * weight.row_bytes);
      visit(rows);
    }

    lock.lock();
    cores_.note_work(seconds_since(start));
    end_step(walk);
    if (walk.streams) prefetch();
    if (interrupts.is_due()) {
      lock.unlock();
      interrupts.poll();
      lock.lock();
    }
  }
}

void Pool::look_up(Panel& panel, std::int64_t first_row, std::int64_t end_row, Interrupts& interrupts,
                   const RowVisitor& visit) {
  WeightState& weight = *panel.weight;
  Walk walk{weight, 0, 0};
  Lock lock(mutex_);
  const ActiveWalk active(*this, lock, walk);
  wait_for_turn(lock, interrupts);
  const bool in_memory = panel.state == Panel::State::kReady;
  Extent extent;
  Transfer transfer = Transfer::kBuffered;
  if (!in_memory) {
    extent = extent_of_rows(panel, first_row, end_row);
    walk.own = take_room(lock, interrupts, weight, slot_bytes(extent.bytes));
    if (!cache_.may_use_cache() || !extent.source->is_cached(extent.offset, extent.bytes))
      transfer = cache_.choose(extent.bytes, false);
    stats_.bytes_read += extent.bytes;
  } else if (!panel.borrowed) {
    ++panel.pins;
  }
  walk.in_step = true;
  ++steps_;
  lock.unlock();
  if (in_memory) {
    // Unlike a step of a walk, this does not use up a panel that was read ahead.
    const OnExit unpin([&] { give_back({}, &panel); });
    return visit(rows_of(panel, panel.data, first_row, end_row));
  }
  const auto start = Interrupts::Clock::now();
  const std::byte* const data = read_now(weight, extent, walk.own, transfer);
  const double stall_seconds = seconds_since(start);
  visit(rows_at(data, weight, first_row, end_row));
  lock.lock();
  stats_.stall_seconds += stall_seconds;
}

}  // namespace headrace::detail

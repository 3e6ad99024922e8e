#include "stream/walk.h"

#include <algorithm>
#include <numeric>

#include "base/parallel.h"
#include "io/timeline_span.h"

namespace headrace::detail {
namespace {

// Fits in a core's second-level cache, and makes the system call's cost negligible.
constexpr std::uint64_t kChunkBytes = 256 * kKiB;

// Chunks are whole register tiles, which are taller for block types, and share no bytes.
std::int64_t chunk_step(StorageFormat format) {
  const Codec& codec = codec_of(format);
  return std::lcm(codec.has_integer_product() ? 16 : 4, codec.encoding().row_step());
}

// Each thread copies its share of the rows from the page cache, a chunk at a time into the same place, and visits each.
void visit_in_chunks(const RowSource& source, std::int64_t first_row, Block block, int threads,
                     const RowVisitor& visit) {
  const std::int64_t rows = source.rows();
  const std::int64_t step = chunk_step(source.format());
  const std::int64_t chunk_rows =
      std::max<std::int64_t>(step, round_down(kChunkBytes * rows / source.stored_bytes(), step));
  const std::uint64_t share_bytes = source.most_buffered_bytes(chunk_rows);
  const auto parts = static_cast<int>(
      std::clamp<std::int64_t>(std::min<std::int64_t>(rows / chunk_rows, block.size() / share_bytes), 1, threads));
  run_in_parallel(parts, [&](int part) {
    const std::int64_t end = part + 1 == parts ? rows : round_down(rows * (part + 1) / parts, step);
    for (std::int64_t row = round_down(rows * part / parts, step); row < end; row += chunk_rows) {
      const EncodedRows chunk = source.part(row, std::min(chunk_rows, end - row))
                                    .read(block.subspan(part * share_bytes), Transfer::kBuffered);
      visit({{&chunk, 1}, first_row + row});
    }
  });
}

}  // namespace

Walk::Walk(WeightState& weight, std::int64_t first_row, std::int64_t end_row, const WalkOptions& options,
           const Execution& execution)
    : weight_(weight),
      store_(*weight.store),
      budget_(store_.budget()),
      options_(options),
      threads_(execution.threads),
      first_row_(first_row),
      end_row_(end_row),
      interrupts_(execution.check_interrupt),
      row_(first_row),
      claim_{weight.panels_of(first_row, end_row)},
      lock_(budget_.monitor.lock()),
      task_(budget_.monitor, lock_, Role::kIdle, [this](bool) {
        release_step();
        if (is_claimed_) store_.prefetcher.remove(claim_);
      }) {
  budget_.keep_plan_current(store_.owner);
  is_claimed_ = !std::ranges::all_of(claim_.panels, &Panel::is_settled);
  if (is_claimed_) store_.prefetcher.add(claim_);
  store_.prefetcher.observe(lock_, {&weight, first_row, end_row}, options.kind, is_claimed_ ? &claim_ : nullptr);
  computes_alone_ = options.cores != nullptr && options.cores->computes_alone();
  lock_.unlock();
}

void Walk::visit_until(std::int64_t end_row, const RowVisitor& visit) {
  try {
    if (!computes_alone_) return take_steps(end_row, threads_, visit);
    run_while_others_sleep(threads_, [&] { take_steps(end_row, 1, visit); });
  } catch (...) {  // What the caller unwinds before the walk may need the mutex.
    if (lock_.owns_lock()) lock_.unlock();
    throw;
  }
}

void Walk::take_steps(std::int64_t end_row, int threads, const RowVisitor& visit) {
  while (row_ < end_row) {
    lock_.lock();
    Panel& panel = *claim_.panels.front();
    if (!panel.is_borrowed) budget_.monitor.wait_for_turn(lock_, interrupts_);
    note_use(panel, row_);
    const Block block = arrange_read(panel, end_row);
    task_.set_role(Role::kStep);
    claim_.is_using_first = true;
    const bool was_read = block.empty() && !panel.is_settled();
    const auto start = Interrupts::Clock::now();
    const std::int64_t row =
        block.empty() ? visit_in_memory(end_row, threads, visit) : read_and_visit(block, end_row, threads, visit);
    const double seconds = seconds_since(start);

    lock_.lock();
    if (options_.cores != nullptr) {
      options_.cores->note_step((row - row_) * weight_.row_bytes, was_read, stall_seconds_, seconds - stall_seconds_);
    }
    release_step();
    advance_to(row);
    task_.set_role(Role::kIdle);
    if (is_claimed_) store_.prefetcher.read_ahead();
    lock_.unlock();
    if (row_ < end_row_) interrupts_.poll();
  }
}

// Counts a panel once, when the walk comes to it at `row`.
void Walk::note_use(Panel& panel, std::int64_t row) {
  if (panel.is_borrowed || row != std::max(first_row_, panel.first_row)) return;
  if (options_.is_counted) budget_.residents.note_use(panel, row == panel.first_row);
  StoreStats& counters = store_.owner.counters;
  if (!panel.is_settled()) ++(panel.is_foreseen ? counters.prefetch_hits : counters.prefetch_misses);
  panel.is_foreseen = false;
}

Block Walk::arrange_read(Panel& panel, std::int64_t end_row) {
  if (panel.has_place()) return {};
  own_ = budget_.cache.take_slot(panel);
  if (own_.empty() && !options_.staging.empty()) return options_.staging;
  // A panel that is larger than the ring may find no gap beside what the caller holds. Some of its rows need less.
  const bool is_in_parts = own_.empty() && panel.bytes > budget_.memory.split().ring_bytes &&
                           (row_ > panel.first_row || end_row < panel.end_row());
  const std::uint64_t bytes =
      is_in_parts ? panel.home_of(row_, std::min(end_row, panel.end_row())).memory_bytes() : panel.bytes;
  if (own_.empty()) own_ = budget_.cache.take_room(lock_, interrupts_, panel, slot_bytes(bytes));
  if (panel.has_place()) {  // Another thread fetched it during the wait for room.
    budget_.memory.give_back(store_.owner.account, own_);
  } else if (!is_in_parts && (panel.is_resident() || !store_.prefetcher.is_still_cached(claim_))) {
    budget_.cache.start_read(panel, std::exchange(own_, {}));
  }
  return own_;
}

std::int64_t Walk::visit_in_memory(std::int64_t end_row, int threads, const RowVisitor& visit) {
  const PanelSpan ahead = claim_.panels;
  std::size_t count = 1;
  for (std::uint64_t bytes = ahead[0]->bytes; ahead[0]->is_settled() && count < ahead.size(); ++count) {
    Panel& next = *ahead[count];
    if (next.first_row >= end_row || !next.is_settled() || (bytes += next.bytes) > options_.most_run_bytes) break;
    note_use(next, next.first_row);
  }
  pinned_ = ahead.first(count);
  for (const auto& panel : pinned_) ++panel->pins;
  stall_seconds_ = budget_.cache.await(lock_, interrupts_, *pinned_.front());
  if (options_.wants_scratch)
    scratch_ = budget_.memory.take_low(store_.owner.account, budget_.memory.split().scratch_bytes);
  lock_.unlock();

  end_row = std::min(end_row, pinned_.back()->end_row());
  parts_.clear();
  for (const auto& panel : pinned_) {
    parts_.push_back(panel->contents_of(std::max(row_, panel->first_row), std::min(end_row, panel->end_row())));
  }
  const TimelineSpan span("compute", weight_.layout.name, (end_row - row_) * weight_.row_bytes);
  visit({parts_, row_, threads, scratch_});
  return end_row;
}

std::int64_t Walk::read_and_visit(Block block, std::int64_t end_row, int threads, const RowVisitor& visit) {
  Panel& panel = *claim_.panels.front();
  end_row = std::min(end_row, panel.end_row());
  const RowSource source = panel.home_of(row_, end_row);
  const std::uint64_t bytes = source.stored_bytes();
  const bool is_cached = PanelCache::is_cached(panel);
  const Transfer transfer = is_cached ? Transfer::kBuffered : store_.owner.page_cache.choose(bytes, true);
  panel.is_cached.reset();
  panel.is_left_in_cache = transfer == Transfer::kBuffered;
  store_.owner.counters.bytes_read += bytes;
  if (options_.wants_scratch)
    scratch_ = budget_.memory.take_low(store_.owner.account, budget_.memory.split().scratch_bytes);
  lock_.unlock();

  const std::string_view name = weight_.layout.name;
  if (is_cached && options_.in_chunks) {
    const TimelineSpan span("read and compute", name, bytes);
    visit_in_chunks(source, row_, block, threads, visit);
    return end_row;
  }
  EncodedRows rows;
  {
    const TimelineSpan span("read", name, bytes);
    rows = source.read(block, transfer, is_cached ? threads : 1);
  }
  const TimelineSpan span("compute", name, bytes);
  visit({{&rows, 1}, row_, threads, scratch_});
  return end_row;
}

void Walk::release_step() {
  budget_.memory.give_back(store_.owner.account, own_);
  budget_.memory.give_back(store_.owner.account, scratch_);
  for (const auto& panel : std::exchange(pinned_, {})) --panel->pins;
  stall_seconds_ = 0;
}

// A panel that was used only in part stays until the next use of any weight, which may go on with the rest.
void Walk::advance_to(std::int64_t row) {
  row_ = row;
  while (!claim_.panels.empty() && claim_.panels.front()->end_row() <= row) {
    Panel& panel = *claim_.panels.front();
    if (is_claimed_) {
      Prefetcher::pass_first(claim_);
    } else {
      claim_ = {claim_.panels.subspan(1)};
    }
    budget_.cache.drop_if_unused(panel);
  }
}

void walk(WeightState& weight, std::int64_t first_row, std::int64_t end_row, const WalkOptions& options,
          const Execution& execution, const RowVisitor& visit) {
  if (first_row < end_row) Walk(weight, first_row, end_row, options, execution).visit_until(end_row, visit);
}

}  // namespace headrace::detail

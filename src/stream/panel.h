// A run of a weight's whole rows: the unit of reading, keeping and dropping.
#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "io/read_queue.h"
#include "io/spill_file.h"
#include "plan/page_cache_policy.h"
#include "plan/resident_set.h"
#include "stream/memory_budget.h"
#include "stream/row_source.h"

namespace headrace::detail {

// What the panels of one store have in common. The budget's mutex guards it.
struct PanelOwner {
  explicit PanelOwner(const StoreOptions& options)
      : page_cache(options.io),
        file_system(options.file_system ? *options.file_system : local_file_system()),
        offload_dir(options.offload_dir) {}

  Account account;
  StoreStats counters;  // Only those of reads, writes and waits are kept here.
  ResidentSet::Model model;
  PageCachePolicy page_cache;

  FileSystem& file_system;
  const std::filesystem::path offload_dir;
  std::shared_ptr<SpillFile> spill_file;

  bool feeds_device = false;
  std::uint64_t ring_share_bytes = 0;  // How much of the ring its guesses may take.
  std::uint64_t last_streamed = 0;     // On the panel cache's clock.
};

// An edited weight shares the panels that the edit did not touch with its original. The first group of fields is fixed
// once the store has the panel, and the budget's mutex guards the others.
struct Panel : ResidentSet::Item, ReadQueue::Request {
  explicit Panel(PanelOwner& store) : owner(store) {}

  std::int64_t end_row() const { return first_row + rows; }
  // It needs no read now, and will need none later.
  bool is_settled() const { return is_borrowed || (is_resident() && is_ready); }
  // It is in memory, or on its way there.
  bool has_place() const { return is_borrowed || !slot.empty(); }
  // Rows [first, end) of the weight.
  EncodedRows contents_of(std::int64_t first, std::int64_t end) const {
    return contents.with_rows(first - first_row, end - first);
  }
  RowSource home_of(std::int64_t first, std::int64_t end) const { return home.part(first - first_row, end - first); }

  PanelOwner& owner;
  std::string_view name;  // The weight's.
  StorageFormat format;   // In memory.
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  bool is_borrowed = false;  // It lies in its source's own memory: always ready, and outside the budget.

  int weights = 0;  // That share it.
  int weights_on_device = 0;

  // These are the PanelCache's.
  RowSource home;  // Empty while the only copy is in `slot`. It never changes once it is set.
  std::shared_ptr<SpillFile> spill_file;
  SpillFile::Range spilled;
  Block slot;
  std::optional<std::list<Panel*>::iterator> place_in_ring;
  EncodedRows contents;
  bool is_ready = false;
  bool is_being_spilled = false;
  bool could_not_spill = false;  // It is then passed over for as long as anything else can make room.
  int pins = 0;
  int holds = 0;                          // Those of the pins that are for copies to a device.
  Transfer transfer = Transfer::kDirect;  // Of the read that is queued.
  std::exception_ptr failure;             // Of the last read.
  std::optional<bool> is_cached;          // What the page cache said when the next use was foreseen.
  bool is_left_in_cache = false;  // The last read went through the page cache in the hope of finding it there again.

  // These are the Prefetcher's.
  int claims = 0;                             // Operations under way that have yet to finish with it.
  std::optional<std::uint64_t> bytes_before;  // Set if it is expected: how much is expected before it.
  bool is_guessed = false;                    // It is an expert's, and a router has hinted at it.
  bool is_foreseen = false;
};

using PanelSpan = std::span<const std::shared_ptr<Panel>>;

}  // namespace headrace::detail

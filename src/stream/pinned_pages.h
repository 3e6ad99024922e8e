// The parts of an arena that are pinned for a device's copies, and what becomes of them in a forked child.
//
// Linux does not share pinned pages with a child: it copies them during the fork. Each worker of a data loader would
// take as much memory as the budget holds. So a child gets blank pages in their place, and reads its panels again.
#pragma once

#include <span>
#include <vector>

#include "stream/panel_cache.h"

namespace headrace::detail {

// Hold the monitor's mutex for every call.
class PinnedPages {
 public:
  PinnedPages(const Arena& arena, PanelCache& cache) : arena_(arena), cache_(cache) {}

  void add(std::span<std::byte> range) { pinned_.push_back(range); }
  void remove(std::span<std::byte> range);

  // A range is still copied if it holds anything that a child might need and could not read again.
  void before_fork();
  void after_fork(bool in_child);

 private:
  const Arena& arena_;
  PanelCache& cache_;
  std::vector<std::span<std::byte>> pinned_;
  std::vector<std::span<std::byte>> blank_;  // Those of them that the fork in progress leaves out.
};

}  // namespace headrace::detail

#include "stream/prefetcher.h"

#include <algorithm>

#include "stream/weight_state.h"

namespace headrace::detail {
namespace {

// A read that is under way cannot be called off, so few long shots may stand in the way of one that is needed.
constexpr std::size_t kMostReadsWithLongShots = 4;

PanelSpan panels_of(const RowRange& rows) {
  return static_cast<const WeightState&>(*rows.weight).panels_of(rows.first_row, rows.end_row);
}

bool is_settled(const CatalogEntry& weight) {
  return std::ranges::all_of(static_cast<const WeightState&>(weight).panels, &Panel::is_settled);
}

std::uint64_t bytes_to_read(PanelSpan panels) {
  std::uint64_t bytes = 0;
  for (const auto& panel : panels) bytes += panel->is_settled() ? 0 : panel->bytes;
  return bytes;
}

}  // namespace

void Prefetcher::observe(Lock& lock, const RowRange& use, UseKind kind, const Claim* claim) {
  // Resident matrices belong to the order too, or it would break each time that a growing reservation displaced one.
  const bool may_need_reads = kind == UseKind::kProduct && owner_.model.streamed_bytes() > 0;
  lookahead_.observe(use, kind, claim != nullptr || may_need_reads);
  list_chosen();
  if (use.weight->layout.use == WeightUse::kRouted) {
    routing_.note_use(use);
    for (const auto& panel : panels_of(use)) stop_guessing(*panel);
  }
  if (claim == nullptr && chosen_.empty()) return long_shots_.empty() ? void() : read_ahead();
  cache_.note_streaming(owner_, claim == nullptr ? 0 : bytes_to_read(claim->panels));
  if (use.weight->layout.use != WeightUse::kRouted) {
    clear_window();
    const std::uint64_t limit_bytes = std::min(owner_.ring_share_bytes, lookahead_.reach_bytes());
    lookahead_.foresee(is_settled, [&](const RowRange& rows) { return extend_window(rows, limit_bytes); });
  }
  cache_.prune_ring(lock);
  read_ahead();
}

void Prefetcher::choose(const RowRange& rows) {
  lookahead_.choose(rows);
  list_chosen();
  cache_.note_streaming(owner_, 0);
  read_ahead();
}

std::optional<CatalogEntry*> Prefetcher::router_after(const CatalogEntry& weight) {
  return owner_.model.streamed_bytes() == 0 ? std::nullopt : routing_.router_after(weight);
}

void Prefetcher::guess_experts(Lock& lock, const CatalogEntry& router, std::span<const float> scores,
                               std::span<const float> next_scores, std::int64_t rows) {
  for (std::vector<Panel*>* list : {&guessed_, &long_shots_}) {
    for (Panel* panel : std::exchange(*list, {})) panel->is_guessed = false;
  }
  const auto list_panels = [](std::span<const RowRange> ranges, std::vector<Panel*>& list) {
    for (const RowRange& range : ranges) {
      for (const auto& panel : panels_of(range)) {
        if (!panel->is_settled() && !std::exchange(panel->is_guessed, true)) list.push_back(panel.get());
      }
    }
  };
  const ExpectedRows expected = routing_.guess(router, scores, next_scores, rows);
  list_panels(expected.likely, guessed_);
  list_panels(expected.long_shots, long_shots_);
  cache_.note_streaming(owner_, 0);
  cache_.prune_ring(lock);
  read_ahead();
}

void Prefetcher::stop_guessing(Panel& panel) {
  if (std::exchange(panel.is_guessed, false) && std::erase(guessed_, &panel) == 0) std::erase(long_shots_, &panel);
}

void Prefetcher::expect(Lock& lock, std::span<const RowRange> upcoming) {
  cache_.note_streaming(owner_, upcoming.empty() ? 0 : bytes_to_read(panels_of(upcoming.front())));
  clear_window();
  for (const RowRange& rows : upcoming) {
    if (!extend_window(rows, owner_.ring_share_bytes)) break;
  }
  cache_.prune_ring(lock);
  read_ahead(true);
}

void Prefetcher::stop_expecting(Panel& panel) {
  if (std::exchange(panel.bytes_before, std::nullopt)) std::erase(window_, &panel);
}

void Prefetcher::forget(Panel& panel) {
  stop_expecting(panel);
  stop_guessing(panel);
  panel.claims -= static_cast<int>(std::erase(chosen_, &panel));
}

// A chosen panel counts as claimed, since it is as sure to be used.
void Prefetcher::list_chosen() {
  for (Panel* panel : chosen_) --panel->claims;
  chosen_.clear();
  for (const RowRange& rows : lookahead_.chosen()) {
    for (const auto& panel : panels_of(rows)) {
      if (panel->is_settled()) continue;
      chosen_.push_back(panel.get());
      ++panel->claims;
    }
  }
}

bool Prefetcher::extend_window(const RowRange& rows, std::uint64_t limit_bytes) {
  for (const auto& panel : panels_of(rows)) {
    if (window_bytes_ >= limit_bytes) break;
    if (panel->is_settled() || panel->bytes_before) continue;
    window_.push_back(panel.get());
    panel->bytes_before = window_bytes_;
    window_bytes_ += panel->bytes;
  }
  return window_bytes_ < limit_bytes;
}

void Prefetcher::clear_window() {
  for (Panel* panel : window_) panel->bytes_before.reset();
  window_.clear();
  window_bytes_ = 0;
}

void Prefetcher::add(Claim& claim) {
  claims_.push_back(&claim);
  for (const auto& panel : claim.panels) ++panel->claims;
}

void Prefetcher::remove(Claim& claim) {
  while (!claim.panels.empty()) pass_first(claim);
  std::erase(claims_, &claim);
}

void Prefetcher::pass_first(Claim& claim) {
  --claim.panels.front()->claims;
  claim = {claim.panels.subspan(1)};
}

void Prefetcher::read_ahead(bool for_device) {
  if (monitor_.has_task(Role::kSeeksRoom)) return;
  std::uint64_t bytes = 0;
  // False when there is no use in going further.
  const auto fetch = [&](Panel& panel, bool is_needed_now, std::uint64_t limit_bytes) {
    if (panel.is_settled()) return true;
    bytes += panel.bytes;
    if (bytes > limit_bytes) return false;
    if (panel.has_place()) return true;
    // The operation itself copies from the page cache: another thread would only take a core from it. A device
    // leaves the cores idle.
    if (panel.is_resident() || for_device || !PanelCache::is_cached(panel)) {
      const Block slot = cache_.take_slot(panel);
      if (slot.empty()) return false;
      cache_.start_read(panel, slot);
    }
    panel.is_foreseen = panel.is_foreseen || !is_needed_now;
    return true;
  };
  const std::uint64_t share_bytes = owner_.ring_share_bytes;
  for (const Claim* claim : claims_) {
    for (std::size_t i = claim->is_using_first ? 1 : 0; i < claim->panels.size(); ++i) {
      if (!fetch(*claim->panels[i], i == 0, share_bytes)) return;
    }
  }
  for (Panel* panel : chosen_) {
    if (!fetch(*panel, false, share_bytes)) return;
  }
  // Some room is left for the experts that were not guessed.
  for (Panel* panel : guessed_) {
    if (panel->claims == 0 && !fetch(*panel, false, share_bytes / 8 * 7)) return;
  }
  // Experts are known only a layer ahead, so half of the ring is left for them.
  const std::uint64_t limit_bytes = catalog_.has_experts() ? share_bytes / 2 : share_bytes;
  for (Panel* panel : window_) {
    if (panel->claims == 0 && !fetch(*panel, false, limit_bytes)) break;
  }
  for (Panel* panel : long_shots_) {
    const bool must_wait = !panel->has_place() && cache_.pending_reads() >= kMostReadsWithLongShots;
    if (must_wait || !fetch(*panel, false, share_bytes / 8 * 7)) return;
  }
}

// Bytes that have left since they were foreseen would be read into the cache again, slowly, and so on every pass.
bool Prefetcher::is_still_cached(const Claim& claim) {
  Panel& panel = *claim.panels.front();
  if (!panel.is_cached.value_or(false)) return PanelCache::is_cached(panel);
  if (panel.home.is_cached()) return true;
  owner_.page_cache.report(false);
  for (Panel* other : window_) other->is_cached.reset();
  for (const auto& other : claim.panels) other->is_cached.reset();
  panel.is_cached = false;
  return false;
}

}  // namespace headrace::detail

// Reads one model's panels ahead of their use: those of operations under way, then those that its look-ahead expects.
#pragma once

#include <span>
#include <vector>

#include "plan/lookahead.h"
#include "plan/routing.h"
#include "stream/panel_cache.h"

namespace headrace::detail {

// Hold the budget's mutex for every call. The catalog's entries are WeightStates.
class Prefetcher {
 public:
  // The panels that an operation has yet to finish with.
  struct Claim {
    PanelSpan panels;
    bool is_using_first = false;
  };

  Prefetcher(const Catalog& catalog, PanelOwner& owner, const Monitor& monitor, PanelCache& cache)
      : catalog_(catalog), owner_(owner), monitor_(monitor), cache_(cache), lookahead_(catalog), routing_(catalog) {}

  // Call it for every use. The claim is given if the use needs reads, and has been added.
  void observe(Lock& lock, const RowRange& use, UseKind kind, const Claim* claim);
  // Says that a router has chosen these rows of an expert.
  void choose(const RowRange& rows);
  // As Routing::router_after. No weight counts as a router while all are resident.
  std::optional<CatalogEntry*> router_after(const CatalogEntry& weight);
  // Reads ahead the experts that a router's scores and the next one's point to, in place of those it guessed before.
  void guess_experts(Lock& lock, const CatalogEntry& router, std::span<const float> scores,
                     std::span<const float> next_scores, std::int64_t rows);
  // For a device, which knows the order: reads these ahead in place of its own guess.
  void expect(Lock& lock, std::span<const RowRange> upcoming);
  // Says that a device has had all of a panel.
  void stop_expecting(Panel& panel);

  // The claim must stay in place from `add` until `remove`.
  void add(Claim& claim);
  void remove(Claim& claim);
  // Takes the first panel off the claim.
  static void pass_first(Claim& claim);

  // Starts reads as far as the ring has room. Call it whenever a slot has come free.
  void read_ahead() { read_ahead(false); }
  // Whether the first of the claim's panels is in the page cache now, where it may have been when it was foreseen.
  bool is_still_cached(const Claim& claim);

  void forget(const CatalogEntry& weight) { lookahead_.forget(weight); }
  void forget(Panel& panel);

 private:
  void list_chosen();
  void stop_guessing(Panel& panel);
  // Adds the rows' panels to the window, and returns whether that is still short of `limit_bytes`.
  bool extend_window(const RowRange& rows, std::uint64_t limit_bytes);
  void clear_window();
  void read_ahead(bool for_device);

  const Catalog& catalog_;
  PanelOwner& owner_;
  const Monitor& monitor_;
  PanelCache& cache_;
  Lookahead lookahead_;
  Routing routing_;
  std::vector<const Claim*> claims_;
  std::vector<Panel*> chosen_;  // Experts' panels that will be used before any other weight is.
  std::vector<Panel*> guessed_;
  std::vector<Panel*> long_shots_;
  std::vector<Panel*> window_;  // What is expected after the current use, as far as the ring reaches.
  std::uint64_t window_bytes_ = 0;
};

}  // namespace headrace::detail

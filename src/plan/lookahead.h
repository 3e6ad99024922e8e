// Which rows of a model's weights will be used next. It holds no panels and reads nothing. Not thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "plan/catalog.h"
#include "plan/use_order.h"

namespace headrace {

enum class UseKind : std::uint8_t {
  kProduct,
  kLease,
  kCopy,  // Reading values out, as a save or an edit does. Such uses often pick a few weights here and there.
};

inline bool overlap(const RowRange& a, const RowRange& b) {
  return a.weight == b.weight && a.first_row < b.end_row && b.first_row < a.end_row;
}

class Lookahead {
 public:
  explicit Lookahead(const Catalog& catalog) : catalog_(catalog) {}

  // Call it for every use. The order is learned only from those that `may_need_reads`, so that it reaches further.
  void observe(const RowRange& use, UseKind kind, bool may_need_reads);
  // Says that a router has chosen these rows of an expert.
  void choose(const RowRange& rows);
  // Call it before the entry leaves the catalog.
  void forget(const CatalogEntry& entry);

  // Experts' rows that will be used before any weight that is not routed.
  std::span<const RowRange> chosen() const { return chosen_; }

  // Passes the uses that are expected next to `expect`, in order, until it returns false or they have come full
  // circle. Where no order has been learned it is the declared one, less small vectors and the weights that are
  // `is_settled` in memory.
  void foresee(const std::function<bool(const CatalogEntry&)>& is_settled,
               const std::function<bool(const RowRange&)>& expect);
  // The most bytes that are worth reading on these guesses.
  std::uint64_t reach_bytes() const;

 private:
  void follow_expert(const RowRange& use, UseKind kind);
  std::optional<Use> next_declared(const Use& after, const std::function<bool(const CatalogEntry&)>& is_settled) const;

  const Catalog& catalog_;
  UseOrder order_;
  std::size_t age_ = 0;  // Of the last weight used that had several versions. The next are guessed to be as old.
  std::vector<RowRange> chosen_;
  std::vector<RowRange> used_experts_;  // Since the last use of a weight that is not routed.
  // The next four leave small vectors out. A bias is declared after its matrix and used before it, and a layer's norms
  // may be declared last, so their places say nothing of what comes next.
  std::optional<Use> last_large_;
  UseKind last_kind_ = UseKind::kProduct;
  std::optional<Use> next_guess_;
  std::uint64_t bytes_guessed_right_ = 0;  // Since the last use that was not the one expected.
};

}  // namespace headrace

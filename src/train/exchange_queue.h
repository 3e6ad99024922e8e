// The exchanges that rounds have begun, and that go on while the ranks compute.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "headrace/internal/transfers.h"

namespace headrace::detail {

// One gather of a round, or all its reductions.
struct OpenExchange {
  Transfers transfers;
  std::vector<std::weak_ptr<Unit>> authors;  // The unit that added each of `transfers.afterwards`.
  std::optional<std::size_t> arrival;        // The unit that it gathers for this rank.
  std::int64_t other_values = 0;             // The size of the other units, whose memory it holds too.
  // It is empty if nothing is on its way. It comes last, so that it is destroyed before the memory that it refers to.
  std::function<std::optional<Collective::Silence>()> wait;

  // Runs what comes after the transfers, but for the units that have been deleted since.
  void conclude() const;
};

// Exchanges end in the order in which they began, so that gradients are added in the same order in every run.
class ExchangeQueue {
 public:
  OpenExchange& push(OpenExchange exchange);
  bool empty() const { return open_.empty(); }
  OpenExchange& oldest() { return open_.front(); }
  OpenExchange pop();

  // The `other_values` of all the exchanges but the newest.
  std::int64_t backlog_values() const { return open_.empty() ? 0 : other_values_ - open_.back().other_values; }

 private:
  std::deque<OpenExchange> open_;
  std::int64_t other_values_ = 0;
};

}  // namespace headrace::detail

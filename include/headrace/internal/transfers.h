// How a parameter takes part in the ranks' rounds.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "headrace/collective.h"

namespace headrace {

// What one round sends and receives.
struct Transfers {
  std::vector<Collective::Send> sends;
  std::vector<Collective::Receive> receives;
  std::vector<std::function<void()>> afterwards;  // These run at the end, and own the memory until then.
};

// Something that ranks gather and reduce. Every rank is asked to serve the same units in the same order.
class Unit {
 public:
  virtual ~Unit() = default;
  // Adds the transfers that give all its values to `ranks`.
  virtual void serve_gather(std::span<const int> ranks, Transfers& transfers) = 0;
  // Adds the transfers that take the gradients of `ranks` to the owners of its slices.
  virtual void serve_reduction(std::span<const int> ranks, Transfers& transfers) = 0;
  // Drops what was gathered.
  virtual void release() = 0;
  // Whether a round may return before its transfers have ended. What it adds to `afterwards` then runs in a later call.
  virtual bool overlaps() const { return false; }
};

}  // namespace headrace

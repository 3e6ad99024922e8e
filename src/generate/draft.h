// One request's guesses for one round, from look-up and from a draft model. Not thread-safe.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "headrace/internal/sampling.h"
#include "headrace/internal/segments.h"
#include "plan/draft_policy.h"

namespace headrace::detail {

// A token that look-up expects, and its chance if those before it are right.
struct Hint {
  internal::Token token;
  double chance;
};

// The odds that each of these is accepted.
std::vector<double> odds_of(std::span<const Hint> hints);

class Draft {
 public:
  // A draft model's second thought for one of the draft's places.
  struct RunnerUp {
    std::size_t place;
    internal::Choice choice;
    double odds;
  };

  const std::vector<internal::Token>& tokens() const { return tokens_; }
  // The likeliest is first.
  const std::vector<RunnerUp>& runners_up() const { return runners_up_; }
  // The odds that all its tokens are accepted.
  double odds() const { return odds_.empty() ? 1 : odds_.back(); }
  // The odds of the tokens and of the runners-up, which are less than those of the token in the same place.
  std::vector<double> all_odds() const;
  // How many tokens, and how many runners-up, are among the `count` likeliest.
  std::pair<std::size_t, std::size_t> likeliest(std::size_t count) const;

  void add(const Hint& hint);
  // Adds the likelier of a draft model's best choice and look-up's hint. With `branches`, the model's other choices
  // become runners-up. Call it only before any hint has been added alone.
  void add(std::span<const internal::Choice> choices, std::optional<Hint> hint, bool branches,
           const DraftPolicy& policy);
  // Tells the policy how the draft model did at a place, given that all before it was right.
  void judge(std::size_t place, internal::Token right, DraftPolicy& policy) const;

 private:
  std::vector<internal::Token> tokens_;
  std::vector<double> odds_;
  std::vector<internal::Choice> best_choices_;  // The draft model's, for the first places.
  std::vector<RunnerUp> runners_up_;
};

}  // namespace headrace::detail

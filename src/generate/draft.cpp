#include "generate/draft.h"

#include <algorithm>
#include <functional>

namespace headrace::detail {
namespace {

using internal::Choice;

// The chance that a source is right although another, which errs independently, names a different token.
double in_dispute(double own, double other) { return own * (1 - other) / (1 - own * other); }

}  // namespace

std::vector<double> odds_of(std::span<const Hint> hints) {
  std::vector<double> odds;
  for (const Hint& hint : hints) odds.push_back(hint.chance * (odds.empty() ? 1 : odds.back()));
  return odds;
}

std::vector<double> Draft::all_odds() const {
  std::vector<double> all = odds_;
  for (const RunnerUp& each : runners_up_) all.push_back(each.odds);
  return all;
}

std::pair<std::size_t, std::size_t> Draft::likeliest(std::size_t count) const {
  std::size_t tokens = 0;
  for (std::size_t others = 0; tokens + others < count;) {
    const bool token_is_next =
        tokens < odds_.size() && (others == runners_up_.size() || odds_[tokens] >= runners_up_[others].odds);
    ++(token_is_next ? tokens : others);
  }
  return {tokens, count - tokens};
}

void Draft::add(const Hint& hint) {
  odds_.push_back(odds() * hint.chance);
  tokens_.push_back(hint.token);
}

void Draft::add(std::span<const Choice> choices, std::optional<Hint> hint, bool branches, const DraftPolicy& policy) {
  const double reached = odds();
  const Hint own{choices.front().token, policy.model_chance(choices.front().probability)};
  const Hint other = hint.value_or(Hint{own.token, 0});
  const auto& [likelier, rival] = other.chance > own.chance ? std::pair(other, own) : std::pair(own, other);
  add({likelier.token, own.token == other.token ? likelier.chance : in_dispute(likelier.chance, rival.chance)});
  best_choices_.push_back(choices.front());
  for (const Choice& choice : choices) {
    if (!branches || choice.token == likelier.token) continue;
    const double its_odds = std::min(reached * policy.alternative_chance(choice.probability), odds());
    const auto place = std::ranges::upper_bound(runners_up_, its_odds, std::greater(), &RunnerUp::odds);
    runners_up_.insert(place, {tokens_.size() - 1, choice, its_odds});
  }
}

void Draft::judge(std::size_t place, internal::Token right, DraftPolicy& policy) const {
  if (place >= best_choices_.size()) return;
  policy.note_model(best_choices_[place].probability, best_choices_[place].token == right);
  for (const RunnerUp& other : runners_up_) {
    if (other.place == place) policy.note_alternative(other.choice.probability, other.choice.token == right);
  }
}

}  // namespace headrace::detail

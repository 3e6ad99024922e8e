#include "plan/use_order.h"

namespace headrace {
namespace {

// Uses in no order at all would otherwise fill memory with pairs.
constexpr std::size_t kMostPairs = 1 << 16;

template <typename Guesses, typename Key>
void learn(Guesses& guesses, const Key& key, const Use& use) {
  auto& guess = guesses.try_emplace(key, typename Guesses::mapped_type{use}).first->second;
  guess = {use, guess.next == use};
}

}  // namespace

void UseOrder::observe(const Use& use) {
  if (after_two_.size() >= kMostPairs) *this = {};
  learn(after_one_, recent_.last, use);
  learn(after_two_, recent_, use);
  first_before_.try_emplace(use, recent_.last);
  recent_ = recent_.then(use);
}

std::optional<Use> UseOrder::predict(const RecentUses& recent) const {
  const auto two = after_two_.find(recent);
  if (two != after_two_.end() && two->second.steady) return two->second.next;
  const auto back = first_before_.find(recent.before);
  const auto further = first_before_.find(recent.last);
  if (two == after_two_.end() && back != first_before_.end() && further != first_before_.end() &&
      (back->second == recent.last || recent.before == recent.last)) {
    return further->second;
  }
  if (const auto one = after_one_.find(recent.last); one != after_one_.end() && one->second.steady) {
    return one->second.next;
  }
  return std::nullopt;
}

}  // namespace headrace

#include "plan/routing.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace headrace {
namespace {

// A wrong guess takes the disk for as long as a right one saves at best.
constexpr float kLikely = 0.75F;
constexpr float kLongShot = 0.25F;
constexpr int kSamplesRemembered = 32;

bool is_router(const CatalogEntry& weight, std::string_view own_name, std::int64_t experts) {
  const auto mentions = [&](std::string_view word) { return own_name.find(word) != std::string_view::npos; };
  const Shape& shape = weight.layout.shape;
  // A few routers also score experts that have no weights.
  return weight.layout.use == WeightUse::kProduct && shape.size() == 2 && !mentions("shared") &&
         (mentions("router") ? shape[0] >= experts && shape[0] <= 2 * experts : mentions("gat") && shape[0] == experts);
}

}  // namespace

void ExpertGuess::rank(std::span<const float> scores, std::int64_t stride) {
  const std::int64_t experts = std::ssize(ranks_);
  std::ranges::fill(ranks_, experts - 1);
  std::vector<std::pair<float, std::int64_t>> order(experts);
  for (std::size_t row = 0; row < scores.size(); row += stride) {
    for (std::int64_t expert = 0; expert < experts; ++expert) {
      const float score = scores[row + expert] + offsets_[expert];
      order[expert] = {std::isfinite(score) ? -score : 0, expert};
    }
    std::ranges::sort(order);
    for (std::int64_t rank = 0; rank < experts; ++rank) {
      ranks_[order[rank].second] = std::min(ranks_[order[rank].second], rank);
    }
  }
  offset_step_ = std::ssize(scores) == stride ? 0.02F * (order[experts / 2].first - order[0].first) : 0;
  is_ranked_ = true;
}

float ExpertGuess::chance(std::int64_t expert) const { return is_ranked_ ? hit_rates_[ranks_[expert]].value : 0; }

void ExpertGuess::learn(const std::vector<bool>& used) {
  const std::int64_t count = std::count(used.begin(), used.end(), true);
  if (!std::exchange(is_ranked_, false) || count == 0) return;
  // Many rows say little about each: one sample for each rank.
  std::vector<std::pair<int, int>> hits_and_tries(ranks_.size());
  for (std::size_t expert = 0; expert < ranks_.size(); ++expert) {
    hits_and_tries[ranks_[expert]].first += used[expert] ? 1 : 0;
    ++hits_and_tries[ranks_[expert]].second;
    if (used[expert] != (ranks_[expert] < count)) offsets_[expert] += used[expert] ? offset_step_ : -offset_step_;
  }
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    const auto [hits, tries] = hits_and_tries[rank];
    if (tries == 0) continue;
    HitRate& rate = hit_rates_[rank];
    rate.samples = std::min(rate.samples + 1, kSamplesRemembered);
    rate.value +=
        (static_cast<float>(hits) / static_cast<float>(tries) - rate.value) / static_cast<float>(rate.samples);
  }
}

void Routing::find_mixtures() {
  searched_ = catalog_.size();
  mixtures_.clear();
  by_router_.clear();
  current_.reset();
  first_scores_.clear();
  // By the name of the module that holds the experts, and their router too.
  std::map<std::string_view, std::pair<std::int64_t, std::vector<Member>>> found;
  for (WeightId id = 0; id < catalog_.size(); ++id) {
    const CatalogEntry* const weight = catalog_.find(id);
    if (weight == nullptr || weight->layout.use != WeightUse::kRouted) continue;
    const std::optional<ExpertName> name = parse_expert_name(catalog_.name(id), is_stack(weight->layout));
    if (!name || !(is_stack(weight->layout) || name->number)) continue;
    auto& [experts, members] = found[name->module];
    experts = std::max(experts, name->number ? *name->number + 1 : weight->layout.shape[0]);
    members.push_back({id, name->number});
  }
  for (WeightId id = 0; id < catalog_.size() && !found.empty(); ++id) {
    const CatalogEntry* const weight = catalog_.find(id);
    const std::string_view name = catalog_.name(id);
    for (std::size_t length = name.size(); weight != nullptr && length-- > 0;) {
      const auto module = length == 0 || name[length - 1] == '.' ? found.find(name.substr(0, length)) : found.end();
      if (module == found.end() || !is_router(*weight, name.substr(length), module->second.first)) continue;
      by_router_[id] = mixtures_.size();
      mixtures_.push_back({id, module->second.first, std::move(module->second.second)});
      found.erase(module);
      break;
    }
  }
}

std::optional<CatalogEntry*> Routing::router_after(const CatalogEntry& weight) {
  if (!catalog_.has_experts()) return std::nullopt;
  if (searched_ != catalog_.size()) find_mixtures();
  const auto own = by_router_.find(weight.id);
  if (own == by_router_.end() || weight.rows < mixtures_[own->second].experts) return std::nullopt;
  if (own->second + 1 == mixtures_.size()) return nullptr;
  const Mixture& mixture = mixtures_[own->second + 1];
  CatalogEntry* const next = catalog_.find(mixture.router);
  return next != nullptr && next->columns == weight.columns && next->rows >= mixture.experts ? next : nullptr;
}

ExpectedRows Routing::guess(const CatalogEntry& router, std::span<const float> scores,
                            std::span<const float> next_scores, std::int64_t rows) {
  if (const std::optional<std::size_t> last = std::exchange(current_, std::nullopt)) {
    Mixture& done = mixtures_[*last];
    done.own.learn(done.used);
    done.early.learn(done.used);
    done.used.assign(done.used.size(), false);
  }
  ExpectedRows expected;
  const auto own = by_router_.find(router.id);
  if (own == by_router_.end()) return expected;
  Mixture& mixture = mixtures_[current_.emplace(own->second)];
  mixture.own.rank(scores, std::ssize(scores) / rows);
  list_rows(mixture, mixture.own, expected);
  if (own->second == 0) first_scores_.assign(scores.end() - std::ssize(scores) / rows, scores.end());
  const bool is_last = own->second + 1 == mixtures_.size();
  Mixture& next = mixtures_[is_last ? 0 : own->second + 1];
  const std::span<const float> hints = is_last ? first_scores_ : next_scores;
  const std::int64_t stride = std::ssize(hints) / (is_last ? 1 : rows);
  if (stride < next.experts || &next == &mixture) return expected;
  next.early.rank(hints, stride);
  list_rows(next, next.early, expected);
  return expected;
}

void Routing::list_rows(const Mixture& mixture, const ExpertGuess& guess, ExpectedRows& expected) const {
  const auto add = [&](std::int64_t expert, const RowRange& rows) {
    const float chance = guess.chance(expert);
    if (chance >= kLongShot) (chance >= kLikely ? expected.likely : expected.long_shots).push_back(rows);
  };
  for (const Member& member : mixture.members) {
    CatalogEntry* const weight = catalog_.find(member.weight);
    if (weight == nullptr || weight->rows == 0) continue;
    if (member.expert) {
      add(*member.expert, {weight, 0, weight->rows});
      continue;
    }
    const std::int64_t each = weight->rows / mixture.experts;
    for (std::int64_t expert = 0; each > 0 && expert < mixture.experts; ++expert) {
      add(expert, {weight, expert * each, (expert + 1) * each});
    }
  }
}

void Routing::note_use(const RowRange& use) {
  if (!current_) return;
  Mixture& mixture = mixtures_[*current_];
  const auto member = std::ranges::lower_bound(mixture.members, use.weight->id, {}, &Member::weight);
  if (member == mixture.members.end() || member->weight != use.weight->id) return;
  mixture.used[member->expert.value_or(use.first_row * mixture.experts / use.weight->rows)] = true;
}

}  // namespace headrace

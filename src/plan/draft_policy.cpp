#include "plan/draft_policy.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "headrace/internal/segments.h"

namespace headrace {
namespace {

constexpr std::size_t kSamplesPerSize = 3;
constexpr std::int64_t kRoundsRemembered = 128;
constexpr std::int64_t kRoundsUntilModelIsIdle = 16;
// Times are noisy, so a row is never taken to be quite free.
constexpr double kLeastShareOfToken = 0.03;

int size_class(std::int64_t rows) { return static_cast<int>(std::lround(2 * std::log2(static_cast<double>(rows)))); }

bool is_far_from(double seconds, double other) { return seconds > 1.6 * other || other > 1.6 * seconds; }

}  // namespace

void PassCosts::note(std::int64_t rows, double seconds) {
  std::deque<Sample>& samples = by_size_[size_class(rows)];
  samples.push_back({rows, seconds, round_});
  if (samples.size() > kSamplesPerSize) samples.pop_front();
  // The page cache, the context or the machine has changed, so the other sizes' times no longer compare.
  if (samples.size() == kSamplesPerSize && is_far_from(samples[0].seconds, samples[1].seconds) &&
      is_far_from(samples[0].seconds, samples[2].seconds) && samples[0].round + 8 < round_) {
    samples.pop_front();
    std::erase_if(by_size_, [&](const auto& each) { return each.second.back().round < samples.front().round; });
  }
  draw_curve();
}

void PassCosts::age() {
  ++round_;
  std::erase_if(by_size_, [&](const auto& each) { return each.second.back().round + kRoundsRemembered < round_; });
  draw_curve();
}

bool PassCosts::knows(std::int64_t rows) const { return by_size_.contains(size_class(rows)); }

std::int64_t PassCosts::most_rows() const { return curve_.empty() ? 0 : curve_.back().rows; }

// The median, and of two the quicker.
const PassCosts::Sample& PassCosts::typical(const std::deque<Sample>& samples) {
  std::vector<std::reference_wrapper<const Sample>> sorted(samples.begin(), samples.end());
  std::sort(sorted.begin(), sorted.end(), [](const Sample& a, const Sample& b) { return a.seconds < b.seconds; });
  return sorted[(sorted.size() - 1) / 2];
}

// Noise only ever adds time. So a size that took longer than a larger one was unlucky, and gets that one's time.
void PassCosts::draw_curve() {
  curve_.clear();
  for (const auto& [size, samples] : by_size_) curve_.push_back(typical(samples));
  for (std::size_t i = curve_.size(); i-- > 1;)
    curve_[i - 1].seconds = std::min(curve_[i - 1].seconds, curve_[i].seconds);
}

double PassCosts::seconds(std::int64_t rows) const {
  if (curve_.empty()) return 0;
  const Sample first = curve_.front();
  if (rows <= first.rows) return first.seconds;
  const auto along = [&](const Sample& a, const Sample& b) {
    return std::lerp(a.seconds, b.seconds, static_cast<double>(rows - a.rows) / static_cast<double>(b.rows - a.rows));
  };
  Sample below = first;
  for (const Sample& above : curve_) {
    if (rows <= above.rows) return along(below, above);
    below = above;
  }
  const double hoped = below.seconds * std::pow(static_cast<double>(rows) / static_cast<double>(below.rows), 0.15);
  return below.rows > first.rows ? std::max(hoped, along(first, below)) : hoped;
}

void Chance::note(bool came_true) {
  fade();
  hits_ += came_true ? 1 : 0;
  tries_ += 1;
}

void Chance::fade() {
  hits_ *= 0.97;
  tries_ *= 0.97;
}

std::size_t DraftPolicy::lookup_class(std::int64_t match) {
  constexpr std::array<std::int64_t, 6> kLeastMatches{2, 3, 4, 6, 8, 16};
  return std::ranges::upper_bound(kLeastMatches, match) - kLeastMatches.begin();
}

std::size_t DraftPolicy::model_class(float confidence) {
  constexpr std::array kLeastConfidences{0.2F, 0.4F, 0.6F, 0.85F};
  return std::ranges::upper_bound(kLeastConfidences, confidence) - kLeastConfidences.begin();
}

std::size_t DraftPolicy::alternative_class(float confidence) {
  constexpr std::array kLeastConfidences{0.02F, 0.06F, 0.12F, 0.22F};
  return std::ranges::upper_bound(kLeastConfidences, confidence) - kLeastConfidences.begin();
}

double DraftPolicy::token_seconds(std::int64_t requests) const {
  const double plain = passes_.seconds(requests) / static_cast<double>(requests);
  return recent_tokens_ > 0 ? std::min(plain, recent_seconds_ / recent_tokens_) : plain;
}

// Sizes that have not been timed are approached in steps.
std::int64_t DraftPolicy::most_drafted(std::int64_t requests) const {
  return std::max(2 * passes_.most_rows() + 2, 2 * requests) - requests;
}

double DraftPolicy::lookup_gain(std::span<const double> odds, std::int64_t requests) const {
  const double worth = token_seconds(requests);
  const std::int64_t most = std::min(std::ssize(odds), most_drafted(requests) / requests);
  double tokens = 0;
  double best = 0;
  for (std::int64_t count = 1; count <= most; ++count) {
    tokens += odds[count - 1] - kLeastShareOfToken;
    const double cost = passes_.seconds(requests * (1 + count)) - passes_.seconds(requests);
    best = std::max(best, tokens * worth - cost / static_cast<double>(requests));
  }
  return best;
}

// One step that checks look-up's tokens puts the first wrong one right, and the model can go on from there.
bool DraftPolicy::prefers_model(std::span<const double> odds, std::int64_t step_rows, std::int64_t requests) const {
  const double gain = model_gain(0, 1, requests);
  if (gain > lookup_gain(odds, requests)) return true;
  return step_rows > 1 &&
         (1 - odds[step_rows - 2]) * gain * static_cast<double>(requests) > model_steps_.seconds(step_rows * requests);
}

double DraftPolicy::model_gain(std::int64_t drafted, double odds, std::int64_t requests) const {
  const double worth = token_seconds(requests);
  const std::int64_t most = std::min(internal::kMostDraftTokens, most_drafted(requests) / requests);
  double tokens = 0;
  double best = 0;
  for (std::int64_t count = drafted + 1; count <= most; ++count) {
    tokens += (odds *= model_overall_.value()) - kLeastShareOfToken;
    const double cost = passes_.seconds(requests * (1 + count)) - passes_.seconds(requests * (1 + drafted)) +
                        static_cast<double>(count - drafted) * model_steps_.seconds(requests);
    best = std::max(best, tokens * worth - cost / static_cast<double>(requests));
  }
  return best;
}

std::vector<std::int64_t> DraftPolicy::choose_lengths(std::span<const std::vector<double>> odds,
                                                      std::int64_t most_tokens) const {
  const std::int64_t requests = std::ssize(odds);
  std::vector<std::pair<double, std::size_t>> tokens;
  for (std::size_t request = 0; request < odds.size(); ++request) {
    for (const double each : odds[request]) tokens.emplace_back(each, request);
  }
  std::ranges::sort(tokens, std::greater());
  const double worth = token_seconds(requests);
  const std::int64_t most = std::min({std::ssize(tokens), most_tokens, most_drafted(requests)});
  double expected = 0;
  double best_gain = 0;
  std::int64_t best_count = 0;
  for (std::int64_t count = 1; count <= most; ++count) {
    expected += tokens[count - 1].first - kLeastShareOfToken;
    const double gain = expected * worth - (passes_.seconds(requests + count) - passes_.seconds(requests));
    if (gain > std::exchange(best_gain, std::max(best_gain, gain))) best_count = count;
  }
  std::vector<std::int64_t> lengths(odds.size());
  for (std::int64_t i = 0; i < best_count; ++i) ++lengths[tokens[i].second];
  return lengths;
}

void DraftPolicy::note_model(float confidence, bool was_right) {
  model_[model_class(confidence)].note(was_right);
  model_overall_.note(was_right);
}

void DraftPolicy::note_model_step(std::int64_t rows, std::optional<double> seconds) {
  // After a pause its weights had to be read again.
  if (seconds && uses_model()) {
    model_steps_.note(rows, *seconds);
    drafting_seconds_ += *seconds;
  }
  rounds_without_model_ = 0;
}

void DraftPolicy::note_round(std::int64_t rows, double pass_seconds, std::int64_t tokens) {
  constexpr double kKept = 0.9;
  passes_.note(rows, pass_seconds);
  passes_.age();
  model_steps_.age();
  recent_seconds_ = kKept * recent_seconds_ + pass_seconds + std::exchange(drafting_seconds_, 0);
  recent_tokens_ = kKept * recent_tokens_ + static_cast<double>(tokens);
  // A draft model that was given up slowly earns another try, since the text may have changed.
  if (++rounds_without_model_ > 1) model_overall_.fade();
}

bool DraftPolicy::uses_model() const { return rounds_without_model_ < kRoundsUntilModelIsIdle; }

void DraftPolicy::forget_model() {
  DraftPolicy fresh;
  model_steps_ = {};
  model_ = fresh.model_;
  alternatives_ = fresh.alternatives_;
  model_overall_ = fresh.model_overall_;
  rounds_without_model_ = 0;
}

}  // namespace headrace

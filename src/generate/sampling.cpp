#include "headrace/internal/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "headrace/error.h"

namespace headrace::internal {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();

// SplitMix64's output for the state that is `count` steps after `state`.
std::uint64_t mix(std::uint64_t state, std::uint64_t count) {
  std::uint64_t bits = state + (count + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
  return bits ^ bits >> 31;
}

double noise(std::uint64_t state, Token token) {
  const double uniform = (static_cast<double>(mix(state, token) >> 12) + 0.5) * 0x1p-52;
  return -std::log(-std::log(uniform));
}

// Empty if no token can be chosen.
std::optional<Token> highest(std::span<const float> scores) {
  float best = kImpossible;
  bool has_nan = false;
  std::optional<Token> chosen;
  for (std::size_t token = 0; token < scores.size(); ++token) {
    has_nan |= std::isnan(scores[token]);
    if (scores[token] > best) best = scores[chosen.emplace(static_cast<Token>(token))];
  }
  return has_nan ? std::nullopt : chosen;
}

Token highest_with_noise(std::span<const float> scores, Token top, std::uint64_t key, std::int64_t position) {
  const std::uint64_t state = mix(key, position);
  const auto noisy = [&](Token token) { return scores[token] + noise(state, token); };
  constexpr double kMostNoise = 37;
  Token chosen = top;
  double best = noisy(top);
  for (Token token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] + kMostNoise <= best) continue;
    if (const double score = noisy(token); score > best) {
      best = score;
      chosen = token;
    }
  }
  return chosen;
}

}  // namespace

std::uint64_t noise_key(std::uint64_t seed, std::span<const Token> prompt) {
  std::uint64_t key = mix(seed, 0);
  for (const Token token : prompt) key = mix(key, token);
  return key;
}

Token choose_token(std::span<const float> scores, std::optional<std::uint64_t> key, std::int64_t position) {
  const std::optional<Token> top = highest(scores);
  if (!top) {
    throw HeadraceError(
        "No token can be chosen: the model's logits are not numbers, or its settings forbid every token. If it "
        "computes in float16, use bfloat16 or float32.");
  }
  return key ? highest_with_noise(scores, *top, *key, position) : *top;
}

std::vector<Choice> guess_tokens(std::span<const float> scores, std::optional<std::uint64_t> key,
                                 std::int64_t position) {
  constexpr std::size_t kMostGuesses = 5;
  const std::optional<Token> top = highest(scores);
  if (!top || std::isinf(scores[*top])) return {{top.value_or(0), 0}};
  // A guess may be wrong, so the least likely tokens are not worth their time.
  std::vector<std::pair<double, Token>> likely;
  for (Token token = 0; token < std::ssize(scores); ++token) {
    if (scores[token] - scores[*top] < -10) continue;
    likely.emplace_back(scores[*top] - scores[token] - (key ? noise(mix(*key, position), token) : 0), token);
  }
  std::vector<Choice> guesses(std::min(kMostGuesses, likely.size()));
  std::partial_sort(likely.begin(), likely.begin() + std::ssize(guesses), likely.end());
  double total = 0;
  for (const auto& each : likely) total += std::exp(likely.front().first - each.first);
  for (std::size_t i = 0; i < guesses.size(); ++i) {
    guesses[i] = {likely[i].second, static_cast<float>(std::exp(likely.front().first - likely[i].first) / total)};
  }
  return guesses;
}

}  // namespace headrace::internal

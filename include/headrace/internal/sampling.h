// Choosing a token from its scores. Pure functions.
//
// A sampled token is the one whose score is highest after Gumbel noise is added, which picks each with the probability
// that the softmax gives it. The noise depends only on a key, the position and the token. So a draft, a batch or the
// order of work cannot change what is chosen, and a draft model that adds the same noise mostly picks the same token.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "headrace/internal/segments.h"

namespace headrace::internal {

// Different prompts get unrelated noise from one seed.
std::uint64_t noise_key(std::uint64_t seed, std::span<const Token> prompt);

// With no key it is the first of the highest scores. Throws HeadraceError if a score is NaN or all are -infinity.
Token choose_token(std::span<const float> scores, std::optional<std::uint64_t> key, std::int64_t position);

struct Choice {
  Token token = 0;
  float probability = 0;  // By the softmax of the scores, noise included.
};

// For a draft: what `choose_token` would give, and then a few runners-up. It is never refused, and never empty.
std::vector<Choice> guess_tokens(std::span<const float> scores, std::optional<std::uint64_t> key,
                                 std::int64_t position);

}  // namespace headrace::internal

// What one pass of a language model works on.
#pragma once

#include <cstdint>
#include <vector>

namespace headrace::internal {

using Token = std::int64_t;
using RequestId = std::int64_t;

// No draft is longer, so no cache is ever taken back by more.
inline constexpr std::int64_t kMostDraftTokens = 24;

// Another guess for a position of a draft. It sees the tokens before that position, and is not kept in the cache.
struct Alternative {
  std::int64_t position = 0;
  Token token = 0;
};

// Consecutive tokens of one request's text. A pass has the rows of its segments one after another.
struct Segment {
  RequestId request = 0;
  std::int64_t start = 0;  // The first token's position. What the cache holds from there on is replaced.
  std::vector<Token> tokens;
  std::int64_t logit_rows = 0;  // Logits are needed for this many of the last tokens.
  bool is_prompt = false;
  std::vector<Alternative> alternatives;  // Their rows follow those of the tokens, and all need logits.

  std::int64_t rows() const { return static_cast<std::int64_t>(tokens.size() + alternatives.size()); }
};

}  // namespace headrace::internal

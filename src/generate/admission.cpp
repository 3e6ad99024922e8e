#include "generate/admission.h"

#include <algorithm>

namespace headrace::detail {
namespace {

using internal::PassLimits;
using internal::Request;

// Computing this many tokens a second time costs about as much as waiting a pass for them.
constexpr std::int64_t kLeastSharedTokens = 64;

std::int64_t input_length(const Request& request) { return std::ssize(request.prompt) + std::ssize(request.source); }

// Most texts end well before their limit, and a cache that outgrows its room only costs time.
std::int64_t expected_length(const Request& request) {
  return input_length(request) + std::min<std::int64_t>(request.most_new_tokens, 256);
}

bool fits_in_wave(const Request& request, std::span<const Applicant> wave, const PassLimits& limits) {
  std::int64_t longest = input_length(request);
  std::int64_t longest_prompt = std::ssize(request.prompt);
  std::int64_t most_new_tokens = request.most_new_tokens;
  for (const Applicant& other : wave) {
    if (other.cached > 0 || (!limits.can_pad && input_length(*other.request) != input_length(request))) return false;
    longest = std::max(longest, input_length(*other.request));
    longest_prompt = std::max(longest_prompt, std::ssize(other.request->prompt));
    most_new_tokens = std::max(most_new_tokens, other.request->most_new_tokens);
  }
  const bool fits_context = limits.context_tokens == 0 || longest_prompt + most_new_tokens <= limits.context_tokens;
  return fits_context && longest * (std::ssize(wave) + 1) <= limits.prompt_rows;
}

}  // namespace

bool may_join(const Request& request, std::span<const Applicant> running, const PassLimits& limits) {
  if (running.empty()) return true;
  std::int64_t tokens = expected_length(request);
  std::int64_t prompt_rows = 0;
  std::int64_t most_shared = 0;
  std::int64_t most_ready = 0;
  for (const Applicant& other : running) {
    const std::vector<internal::Token>& prompt = other.request->prompt;
    const std::int64_t shared = std::ranges::mismatch(prompt, request.prompt).in1 - prompt.begin();
    tokens += expected_length(*other.request) - shared;
    prompt_rows += std::max<std::int64_t>(std::ssize(prompt) - other.cached, 0);
    most_shared = std::max(most_shared, shared);
    most_ready = std::max(most_ready, std::min(shared, other.cached));
  }
  if (std::ssize(running) >= limits.logit_rows || tokens > limits.cache_tokens) return false;
  if (limits.in_waves) return fits_in_wave(request, running, limits);
  return prompt_rows < limits.prompt_rows && most_shared - most_ready < kLeastSharedTokens;
}

}  // namespace headrace::detail

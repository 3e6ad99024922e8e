#include "generate/lookup.h"

#include <algorithm>
#include <span>
#include <tuple>

namespace headrace::detail {
namespace {

constexpr std::size_t kMostCandidates = 256;
constexpr std::int64_t kLongestMatch = 32;
// A shorter match may be a common phrase. From here on the text is probably being copied.
constexpr std::int64_t kLongMatch = 4;

}  // namespace

std::int64_t Lookup::match_before(std::size_t end) const {
  const auto most = std::min<std::int64_t>(kLongestMatch, static_cast<std::int64_t>(end));
  std::int64_t length = 0;
  while (length < most && text_[end - 1 - length] == text_[text_.size() - 1 - length]) ++length;
  return length;
}

void Lookup::append(internal::Token token) {
  const bool goes_on = match_ > 0 && text_[source_] == token;
  text_.push_back(token);
  std::vector<std::size_t>& ends = ends_[token];
  match_ = goes_on ? match_before(++source_) : 0;
  // After an edited word, copying most likely goes on a little further along. Else the newest is the best guess.
  const auto distance = [&](std::size_t end) {
    return copied_ > 0 && end >= copied_ && end < copied_ + kLongestMatch ? end - copied_
                                                                          : kLongestMatch + text_.size() - end;
  };
  for (const std::size_t end :
       std::span(ends).last(match_ == kLongestMatch ? 0 : std::min(ends.size(), kMostCandidates))) {
    const std::int64_t length = match_before(end);
    if (length < match_ || (length == match_ && distance(end) >= distance(source_))) continue;
    match_ = length;
    source_ = end;
  }
  if (match_ >= kLongMatch) copied_ = source_;
  ends.push_back(text_.size());
}

std::vector<internal::Token> Lookup::propose(std::int64_t count) const {
  std::vector<internal::Token> tokens;
  for (std::int64_t i = 0; match_ > 0 && i < count; ++i)
    tokens.push_back(text_[source_ + i % (text_.size() - source_)]);
  return tokens;
}

std::pair<std::vector<internal::Token>, std::int64_t> Lookup::propose_after(std::span<const internal::Token> draft,
                                                                            std::int64_t count) {
  const std::tuple before(match_, source_, copied_);
  for (const internal::Token token : draft) append(token);
  std::pair proposal(propose(count), match_);
  for (const internal::Token token : draft) ends_[token].pop_back();
  text_.resize(text_.size() - draft.size());
  std::tie(match_, source_, copied_) = before;
  return proposal;
}

}  // namespace headrace::detail

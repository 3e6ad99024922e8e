// Drafts from the text so far: what followed its last tokens when they came before. Not thread-safe.
#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "headrace/internal/segments.h"

namespace headrace::detail {

class Lookup {
 public:
  void append(internal::Token token);

  // How many of the text's last tokens came before in the same order. Zero if there is nothing to propose.
  std::int64_t match() const { return match_; }
  // What followed them. If that runs into the end of the text, it repeats.
  std::vector<internal::Token> propose(std::int64_t count) const;
  // What `propose` and `match` would give if the text went on with `draft`.
  std::pair<std::vector<internal::Token>, std::int64_t> propose_after(std::span<const internal::Token> draft,
                                                                      std::int64_t count);

 private:
  std::int64_t match_before(std::size_t end) const;

  std::vector<internal::Token> text_;
  std::unordered_map<internal::Token, std::vector<std::size_t>> ends_;  // The positions after each token.
  std::int64_t match_ = 0;
  std::size_t source_ = 0;  // Where the proposal begins.
  std::size_t copied_ = 0;  // How far the last long match had come.
};

}  // namespace headrace::detail

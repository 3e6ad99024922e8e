// Decides what each pass of a language model works on: which requests, how much of their prompts, and which drafts.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "headrace/internal/sampling.h"
#include "headrace/internal/segments.h"

namespace headrace::internal {

// What a draft model can do.
struct DraftLimits {
  std::int64_t logit_rows = 1;      // In one step. Zero if it cannot draft at all.
  std::int64_t context_tokens = 0;  // If it is set, longer texts and sources get look-up alone.
  bool can_batch = true;
};

// What the model's cache can do, and what fits in memory. Each count is at least one.
struct PassLimits {
  std::int64_t logit_rows = 1;  // Which also limits the requests that run together.
  std::int64_t prompt_rows = 1;
  std::int64_t cache_tokens = 1;  // Requests are admitted while their texts would stay within it.
  bool can_split_prompts = true;
  bool can_take_back = true;  // Without it there are no drafts.
  // The cache has one length for all its texts. So requests begin together, the next wait until all have ended, and
  // only a request that began alone gets drafts.
  bool in_waves = false;
  bool can_branch = false;          // Whether a segment may have alternatives.
  bool can_pad = true;              // Whether a wave's prompts may differ in length.
  std::int64_t context_tokens = 0;  // If it is set, no wave grows longer.
  DraftLimits draft;
};

struct Request {
  std::vector<Token> prompt;
  std::vector<Token> source;  // What an encoder reads. The prompt is then the decoder's.
  std::int64_t most_new_tokens = 1;
  std::vector<Token> end_tokens;
};

// What follows once a token has been chosen from one of a segment's rows of logits.
enum class Verdict : std::uint8_t {
  kNextRow,   // It was guessed, so the logits of that guess's row hold too.
  kNextPass,  // The segment's other rows are of no use.
  kEndToken,
  kFullLength,
};

struct Acceptance {
  Verdict verdict = Verdict::kNextPass;
  std::int64_t next_row = 0;  // Among the segment's rows of logits.
};

// A round is `admit`, any number of draft steps, `plan_pass`, the pass itself, `accept` for its rows, and `end_round`.
// The scheduler learns what drafts gain as it goes, so keep one for each model. Not thread-safe. Methods that take a
// request throw ArgumentError if it is not there.
class Scheduler {
 public:
  Scheduler();
  ~Scheduler();

  void use_drafts(bool from_lookup, bool from_model);
  void forget_draft_model();
  // Whether the draft model suits a running request, and has paid lately or has yet to be tried.
  bool wants_draft_model() const;

  void add(RequestId id, Request request);
  // Returns how many of its tokens the cache holds.
  std::int64_t remove(RequestId id);
  // Removes all requests.
  void clear();
  std::size_t waiting() const;
  std::vector<RequestId> running() const;

  // Starts requests in the order in which they were added. `resume` says how much of a prompt is in the cache already.
  void admit(const PassLimits& limits, const std::function<std::int64_t(RequestId, const std::vector<Token>&)>& resume);

  // The requests for which the draft model should go on, each as a segment of its text and draft from position zero.
  // With several rows of logits, it ends with tokens that look-up expects. Empty when drafting is over.
  std::vector<Segment> plan_draft_step();
  // Takes its guesses for each of those rows, best first, or no rows if it cannot go on. Leave the time out if it is
  // not that of a usual step.
  void note_draft_step(std::span<const std::vector<Choice>> guesses, std::optional<double> seconds);

  std::vector<Segment> plan_pass();
  // Call it for a segment's first row of logits, and then for each row that it names.
  Acceptance accept(RequestId id, Token token);
  // Call it only if the pass succeeded. Leave the time out if it is not that of a usual pass.
  void end_round(std::optional<double> pass_seconds);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace headrace::internal

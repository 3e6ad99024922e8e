#include "headrace/internal/scheduler.h"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <tuple>
#include <utility>

#include "generate/admission.h"
#include "generate/draft.h"
#include "generate/lookup.h"
#include "headrace/error.h"
#include "plan/draft_policy.h"

namespace headrace::internal {
namespace {

using detail::Hint;

// A draft model's step takes look-up's hints along, as far as they have these odds, and so gives several tokens at
// once.
constexpr double kLeastOddsInStep = 0.25;

struct Job {
  bool is_in_prompt() const { return cached < std::ssize(request.prompt); }
  std::int64_t tokens_left() const { return std::ssize(request.prompt) + request.most_new_tokens - std::ssize(text); }
  // The pass that checks a draft yields one token more.
  std::int64_t draft_room() const { return std::min(kMostDraftTokens, tokens_left() - 1) - std::ssize(draft.tokens()); }
  bool is_end(Token token) const { return std::ranges::find(request.end_tokens, token) != request.end_tokens.end(); }

  RequestId id;
  Request request;
  std::vector<Token> text;
  std::int64_t cached = 0;
  detail::Lookup lookup;
  // These are of the current round.
  detail::Draft draft;
  std::vector<Hint> hints;     // What look-up expects after the draft.
  std::int64_t step_rows = 0;  // The rows of logits in the draft model's next step. Zero if it has none to make.
  std::size_t checked = 0;     // The draft's tokens that are in the pass.
  std::size_t checked_runners_up = 0;
  std::size_t accepted = 0;   // Rows that have given a token.
  bool has_branched = false;  // A runner-up was right.
  std::int64_t planned = 0;   // What will be cached once the pass has run, without the draft.
};

}  // namespace

struct Scheduler::State {
  // The list that has the request, and its place there.
  std::pair<std::list<Job>&, std::list<Job>::iterator> find(RequestId id);
  bool may_draft() const;
  bool suits_model(const Job& job) const;
  void begin_drafts();
  void look_up(Job& job) const;
  std::int64_t rows_of_step(const Job& job) const;
  void go_on_drafting(Job& job, bool with_model) const;
  void take_step(Job& job, std::span<const std::vector<Choice>> rows) const;

  DraftPolicy policy;
  bool from_lookup = false;
  bool from_model = false;
  PassLimits limits;
  std::list<Job> waiting;
  std::list<Job> running;
  bool shares_a_wave = false;  // The cache has rows of several requests, even if only one is still running.
  // These are of the current round. It has no rows to time if it works on a prompt.
  std::int64_t timed_rows = 0;
  std::int64_t new_tokens = 0;
};

std::pair<std::list<Job>&, std::list<Job>::iterator> Scheduler::State::find(RequestId id) {
  for (std::list<Job>* jobs : {&running, &waiting}) {
    if (const auto job = std::ranges::find(*jobs, id, &Job::id); job != jobs->end()) return {*jobs, job};
  }
  throw ArgumentError(fmt::format("There is no request {}. Add it first.", id));
}

// A pass with a prompt in it is limited by arithmetic, so more rows would not come cheap.
bool Scheduler::State::may_draft() const {
  const std::int64_t requests = std::ssize(running);
  return limits.can_take_back && requests > 0 && !shares_a_wave && std::ranges::none_of(running, &Job::is_in_prompt) &&
         policy.may_draft(requests);
}

bool Scheduler::State::suits_model(const Job& job) const {
  const DraftLimits& draft = limits.draft;
  const std::int64_t longest = std::max(std::ssize(job.text) + job.draft_room() + std::ssize(job.draft.tokens()) - 1,
                                        std::ssize(job.request.source));
  return from_model && limits.can_take_back && !shares_a_wave && draft.logit_rows > 0 &&
         (draft.can_batch || running.size() == 1) && (draft.context_tokens == 0 || longest <= draft.context_tokens);
}

void Scheduler::State::begin_drafts() {
  const bool drafts = may_draft();
  for (Job& job : running) {
    job.draft = {};
    job.step_rows = 0;
    if (!drafts || job.draft_room() == 0) continue;
    look_up(job);
    go_on_drafting(
        job, suits_model(job) && policy.prefers_model(odds_of(job.hints), rows_of_step(job), std::ssize(running)));
  }
}

void Scheduler::State::look_up(Job& job) const {
  job.hints.clear();
  if (!from_lookup) return;
  auto [tokens, match] = job.lookup.propose_after(job.draft.tokens(), job.draft_room());
  for (const Token token : tokens) {
    if (job.is_end(token)) break;
    job.hints.push_back({token, policy.lookup_chance(match++)});
  }
}

std::int64_t Scheduler::State::rows_of_step(const Job& job) const {
  const std::int64_t likely =
      std::ranges::count_if(odds_of(job.hints), [](double odds) { return odds >= kLeastOddsInStep; });
  return std::min(
      {1 + likely, job.draft_room(), std::max<std::int64_t>(limits.draft.logit_rows / std::ssize(running), 1)});
}

// Without the model, the draft ends with look-up's hints.
void Scheduler::State::go_on_drafting(Job& job, bool with_model) const {
  job.step_rows = with_model ? rows_of_step(job) : 0;
  if (job.step_rows > 0) return;
  for (const Hint& hint : job.hints) job.draft.add(hint);
}

// A row after the first holds only if the draft has gone the way of the hints.
void Scheduler::State::take_step(Job& job, std::span<const std::vector<Choice>> rows) const {
  for (std::size_t row = 0; row < rows.size(); ++row) {
    std::vector<Choice> choices = rows[row];
    const std::optional<Hint> hint = row < job.hints.size() ? std::optional(job.hints[row]) : std::nullopt;
    if (choices.empty() || job.is_end(choices.front().token)) break;
    std::erase_if(choices, [&](const Choice& each) { return job.is_end(each.token); });
    job.draft.add(choices, hint, limits.can_branch, policy);
    if (row + 1 < rows.size() && job.draft.tokens().back() == job.hints[row].token) continue;
    look_up(job);
    const std::int64_t drafted = std::ssize(job.draft.tokens());
    return go_on_drafting(job, policy.model_gain(drafted, job.draft.odds(), std::ssize(running)) > 0);
  }
  look_up(job);
  go_on_drafting(job, false);
}

Scheduler::Scheduler() : state_(std::make_unique<State>()) {}

Scheduler::~Scheduler() = default;

void Scheduler::use_drafts(bool from_lookup, bool from_model) {
  state_->from_lookup = from_lookup;
  state_->from_model = from_model;
}

void Scheduler::forget_draft_model() { state_->policy.forget_model(); }

bool Scheduler::wants_draft_model() const {
  const auto suits = [&](const Job& job) { return state_->suits_model(job); };
  return state_->policy.uses_model() && std::ranges::any_of(state_->running, suits);
}

void Scheduler::add(RequestId id, Request request) {
  if (request.prompt.empty() || request.most_new_tokens < 1) {
    throw ArgumentError("A request needs a token to start from, and room for a new one.");
  }
  std::vector<Token> text = request.prompt;
  state_->waiting.push_back({id, std::move(request), std::move(text)});
}

std::int64_t Scheduler::remove(RequestId id) {
  const auto [jobs, job] = state_->find(id);
  const std::int64_t cached = job->cached;
  jobs.erase(job);
  return cached;
}

void Scheduler::clear() {
  state_->waiting.clear();
  state_->running.clear();
}

std::size_t Scheduler::waiting() const { return state_->waiting.size(); }

std::vector<RequestId> Scheduler::running() const {
  std::vector<RequestId> ids;
  for (const Job& job : state_->running) ids.push_back(job.id);
  return ids;
}

void Scheduler::admit(const PassLimits& limits,
                      const std::function<std::int64_t(RequestId, const std::vector<Token>&)>& resume) {
  State& state = *state_;
  state.limits = limits;
  const bool is_new_wave = state.running.empty();
  std::vector<detail::Applicant> batch;
  for (const Job& job : state.running) batch.push_back({&job.request, job.cached});
  while (!state.waiting.empty() && detail::may_join(state.waiting.front().request, batch, limits)) {
    state.running.splice(state.running.end(), state.waiting, state.waiting.begin());
    Job& job = state.running.back();
    job.cached = resume(job.id, job.text);
    for (const Token token : job.request.source) job.lookup.append(token);
    for (const Token token : job.text) job.lookup.append(token);
    batch.push_back({&job.request, job.cached});
  }
  state.shares_a_wave = limits.in_waves && (batch.size() > 1 || (state.shares_a_wave && !is_new_wave));
  state.begin_drafts();
}

std::vector<Segment> Scheduler::plan_draft_step() {
  std::vector<Segment> segments;
  for (const Job& job : state_->running) {
    if (job.step_rows == 0) continue;
    std::vector<Token>& tokens = segments.emplace_back(Segment{job.id, 0, job.text, job.step_rows}).tokens;
    tokens.insert(tokens.end(), job.draft.tokens().begin(), job.draft.tokens().end());
    for (const Hint& hint : std::span(job.hints).first(job.step_rows - 1)) tokens.push_back(hint.token);
  }
  return segments;
}

void Scheduler::note_draft_step(std::span<const std::vector<Choice>> guesses, std::optional<double> seconds) {
  if (!guesses.empty())
    state_->policy.note_model_step(std::max(std::ssize(guesses), std::ssize(state_->running)), seconds);
  for (Job& job : state_->running) {
    if (job.step_rows == 0) continue;
    const auto own = guesses.first(std::min<std::size_t>(job.step_rows, guesses.size()));
    guesses = guesses.subspan(own.size());
    state_->take_step(job, own);
  }
}

std::vector<Segment> Scheduler::plan_pass() {
  State& state = *state_;
  const PassLimits& limits = state.limits;
  std::vector<std::vector<double>> odds;
  for (const Job& job : state.running) odds.push_back(job.draft.all_odds());
  const std::vector<std::int64_t> lengths = state.policy.choose_lengths(odds, limits.logit_rows - std::ssize(odds));
  const bool splits = limits.can_split_prompts && !state.shares_a_wave;
  std::int64_t prompt_rows = limits.prompt_rows;
  std::vector<Segment> segments;
  state.timed_rows = state.new_tokens = 0;
  for (std::size_t i = 0; Job& job : state.running) {
    std::tie(job.checked, job.checked_runners_up) = job.draft.likeliest(lengths[i++]);
    job.accepted = 0;
    job.has_branched = false;
    job.planned = std::ssize(job.text);
    if (job.is_in_prompt() && splits) {
      job.planned = std::min(job.planned, job.cached + prompt_rows);
      prompt_rows -= job.planned - job.cached;
    }
    if (job.planned == job.cached) continue;
    std::vector<Token> tokens(job.text.begin() + job.cached, job.text.begin() + job.planned);
    const auto drafted = static_cast<std::int64_t>(job.checked);
    tokens.insert(tokens.end(), job.draft.tokens().begin(), job.draft.tokens().begin() + drafted);
    const std::int64_t logit_rows = job.planned == std::ssize(job.text) ? 1 + drafted : 0;
    Segment& segment =
        segments.emplace_back(Segment{job.id, job.cached, std::move(tokens), logit_rows, job.is_in_prompt()});
    for (const auto& each : std::span(job.draft.runners_up()).first(job.checked_runners_up)) {
      segment.alternatives.push_back({job.planned + static_cast<std::int64_t>(each.place), each.choice.token});
    }
    state.timed_rows += segment.rows();
  }
  if (std::ranges::any_of(segments, &Segment::is_prompt)) state.timed_rows = 0;
  return segments;
}

Acceptance Scheduler::accept(RequestId id, Token token) {
  Job& job = *state_->find(id).second;
  DraftPolicy& policy = state_->policy;
  const detail::Draft& draft = job.draft;
  const std::size_t place = job.accepted++;
  // What would have been guessed is known whether or not it was checked, so the chances are learned at no cost.
  if (job.lookup.match() > 0) policy.note_lookup(job.lookup.match(), job.lookup.propose(1).front() == token);
  std::optional<std::size_t> next_row;
  if (!job.has_branched) {
    job.planned = job.cached = std::ssize(job.text);
    draft.judge(place, token, policy);
    if (place < job.checked && draft.tokens()[place] == token) next_row = place + 1;
    for (std::size_t i = 0; i < job.checked_runners_up; ++i) {
      if (draft.runners_up()[i].place != place || draft.runners_up()[i].choice.token != token) continue;
      next_row = job.checked + 1 + i;
      job.has_branched = true;
    }
  }
  job.text.push_back(token);
  job.lookup.append(token);
  ++state_->new_tokens;
  if (job.is_end(token)) return {Verdict::kEndToken};
  if (job.tokens_left() == 0) return {Verdict::kFullLength};
  return next_row ? Acceptance{Verdict::kNextRow, static_cast<std::int64_t>(*next_row)} : Acceptance{};
}

void Scheduler::end_round(std::optional<double> pass_seconds) {
  State& state = *state_;
  for (Job& job : state.running) job.cached = job.planned;
  if (pass_seconds && state.timed_rows > 0) state.policy.note_round(state.timed_rows, *pass_seconds, state.new_tokens);
}

}  // namespace headrace::internal

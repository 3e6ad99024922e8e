#include "headrace/internal/scheduler.h"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <tuple>
#include <utility>

#include "generate/admission.h"
#include "generate/lookup.h"
#include "headrace/error.h"
#include "plan/draft_policy.h"

namespace headrace::internal {
namespace {

// A draft model's second thought for one of the draft's places.
struct RunnerUp {
  std::size_t place;
  Choice choice;
  double odds;
};

struct Draft {
  std::vector<Token> tokens;
  std::vector<double> odds;          // That each is accepted.
  std::vector<float> confidences;    // Only for a draft model's tokens.
  std::vector<RunnerUp> runners_up;  // The likeliest is first.
  bool grows = false;                // The draft model is still at it.

  void add(Token token, double chance) {
    tokens.push_back(token);
    odds.push_back(chance * (odds.empty() ? 1 : odds.back()));
  }

  // The odds of the tokens and of the runners-up, which are less than those of the token in the same place.
  std::vector<double> all_odds() const {
    std::vector<double> all = odds;
    for (const RunnerUp& each : runners_up) all.push_back(each.odds);
    return all;
  }

  // How many tokens, and how many runners-up, are among the `count` likeliest.
  std::pair<std::size_t, std::size_t> likeliest(std::size_t count) const {
    std::size_t first = 0;
    for (std::size_t second = 0; first + second < count;) {
      ++(first < odds.size() && (second == runners_up.size() || odds[first] >= runners_up[second].odds) ? first
                                                                                                        : second);
    }
    return {first, count - first};
  }
};

struct Job {
  bool is_in_prompt() const { return cached < std::ssize(request.prompt); }
  std::int64_t tokens_left() const { return std::ssize(request.prompt) + request.most_new_tokens - std::ssize(text); }
  // The pass that checks a draft yields one token more.
  std::int64_t most_drafted() const { return std::min(kMostDraftTokens, tokens_left() - 1); }
  bool is_end(Token token) const { return std::ranges::find(request.end_tokens, token) != request.end_tokens.end(); }

  RequestId id;
  Request request;
  std::vector<Token> text;
  std::int64_t cached = 0;
  detail::Lookup lookup;
  // These are of the current round.
  Draft draft;
  std::size_t checked = 0;  // The draft's tokens that are in the pass.
  std::size_t checked_runners_up = 0;
  std::size_t accepted = 0;   // Rows that have given a token.
  bool has_branched = false;  // A runner-up was right.
  std::int64_t planned = 0;   // What will be cached once the pass has run, without the draft.
};

}  // namespace

struct Scheduler::State {
  std::list<Job>::iterator find(RequestId id);
  bool may_draft() const;
  void begin_drafts();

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

std::list<Job>::iterator Scheduler::State::find(RequestId id) {
  for (std::list<Job>* jobs : {&running, &waiting}) {
    if (const auto job = std::ranges::find(*jobs, id, &Job::id); job != jobs->end()) return job;
  }
  throw ArgumentError(fmt::format("There is no request {}. Add it first.", id));
}

// A pass with a prompt in it is limited by arithmetic, so more rows would not come cheap.
bool Scheduler::State::may_draft() const {
  const std::int64_t requests = std::ssize(running);
  return limits.can_take_back && requests > 0 && !shares_a_wave && std::ranges::none_of(running, &Job::is_in_prompt) &&
         policy.may_draft(requests);
}

void Scheduler::State::begin_drafts() {
  for (Job& job : running) job.draft = {};
  if (!may_draft()) return;
  const std::int64_t requests = std::ssize(running);
  const double model_gain = from_model ? policy.model_gain(0, 1, requests) : 0;
  for (Job& job : running) {
    std::int64_t match = job.lookup.match();
    for (const Token token : job.lookup.propose(from_lookup ? job.most_drafted() : 0)) {
      if (job.is_end(token)) break;
      job.draft.add(token, policy.lookup_chance(match++));
    }
    if (job.most_drafted() > 0 && model_gain > policy.lookup_gain(job.draft.odds, requests))
      job.draft = {.grows = true};
  }
}

Scheduler::Scheduler() : state_(std::make_unique<State>()) {}

Scheduler::~Scheduler() = default;

void Scheduler::use_drafts(bool from_lookup, bool from_model) {
  state_->from_lookup = from_lookup;
  state_->from_model = from_model;
}

void Scheduler::forget_draft_model() { state_->policy.forget_model(); }

bool Scheduler::wants_draft_model() const { return state_->from_model && state_->policy.uses_model(); }

void Scheduler::add(RequestId id, Request request) {
  if (request.prompt.empty() || request.most_new_tokens < 1) {
    throw ArgumentError("A request needs a token to start from, and room for a new one.");
  }
  std::vector<Token> text = request.prompt;
  state_->waiting.push_back({id, std::move(request), std::move(text)});
}

std::int64_t Scheduler::remove(RequestId id) {
  const auto job = state_->find(id);
  const std::int64_t cached = job->cached;
  const bool is_running = std::ranges::find(state_->running, id, &Job::id) != state_->running.end();
  (is_running ? state_->running : state_->waiting).erase(job);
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
    if (!job.draft.grows) continue;
    std::vector<Token>& tokens = segments.emplace_back(Segment{job.id, 0, job.text, 1}).tokens;
    tokens.insert(tokens.end(), job.draft.tokens.begin(), job.draft.tokens.end());
  }
  return segments;
}

void Scheduler::note_draft_step(std::span<const std::vector<Choice>> guesses, std::optional<double> seconds) {
  DraftPolicy& policy = state_->policy;
  const std::int64_t requests = std::ssize(state_->running);
  policy.note_model_step(requests, seconds);
  for (Job& job : state_->running) {
    Draft& draft = job.draft;
    if (!std::exchange(draft.grows, false) || guesses.empty()) continue;
    const std::span<const Choice> own = guesses.front();
    guesses = guesses.subspan(1);
    if (own.empty() || job.is_end(own.front().token)) continue;
    const double reached = draft.odds.empty() ? 1 : draft.odds.back();
    draft.add(own.front().token, policy.model_chance(own.front().probability));
    draft.confidences.push_back(own.front().probability);
    for (const Choice& other : state_->limits.can_branch ? own.subspan(1) : own.first(0)) {
      const double odds = std::min(reached * policy.alternative_chance(other.probability), draft.odds.back());
      if (job.is_end(other.token)) continue;
      const auto place = std::ranges::upper_bound(draft.runners_up, odds, std::greater(), &RunnerUp::odds);
      draft.runners_up.insert(place, {draft.tokens.size() - 1, other, odds});
    }
    const std::int64_t drafted = std::ssize(draft.tokens);
    draft.grows = drafted < job.most_drafted() && policy.model_gain(drafted, draft.odds.back(), requests) > 0;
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
    tokens.insert(tokens.end(), job.draft.tokens.begin(), job.draft.tokens.begin() + drafted);
    const std::int64_t logit_rows = job.planned == std::ssize(job.text) ? 1 + drafted : 0;
    Segment& segment =
        segments.emplace_back(Segment{job.id, job.cached, std::move(tokens), logit_rows, job.is_in_prompt()});
    for (const RunnerUp& each : std::span(job.draft.runners_up).first(job.checked_runners_up)) {
      segment.alternatives.push_back({job.planned + static_cast<std::int64_t>(each.place), each.choice.token});
    }
    state.timed_rows += segment.rows();
  }
  if (std::ranges::any_of(segments, &Segment::is_prompt)) state.timed_rows = 0;
  return segments;
}

Acceptance Scheduler::accept(RequestId id, Token token) {
  Job& job = *state_->find(id);
  DraftPolicy& policy = state_->policy;
  const Draft& draft = job.draft;
  const std::size_t place = job.accepted++;
  // What would have been guessed is known whether or not it was checked, so the chances are learned at no cost.
  if (job.lookup.match() > 0) policy.note_lookup(job.lookup.match(), job.lookup.propose(1).front() == token);
  std::optional<std::size_t> next_row;
  if (!job.has_branched) {
    job.planned = job.cached = std::ssize(job.text);
    if (place < draft.confidences.size()) policy.note_model(draft.confidences[place], draft.tokens[place] == token);
    if (place < job.checked && draft.tokens[place] == token) next_row = place + 1;
    for (std::size_t i = 0; i < draft.runners_up.size(); ++i) {
      const RunnerUp& other = draft.runners_up[i];
      if (other.place != place) continue;
      policy.note_alternative(other.choice.probability, other.choice.token == token);
      if (other.choice.token != token || i >= job.checked_runners_up) continue;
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

// The scheduler and its draft policy, driven by a made-up model with made-up times.
#include "headrace/internal/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "generate/lookup.h"
#include "plan/draft_policy.h"

namespace headrace::internal {
namespace {

using Text = std::vector<Token>;

Text random_text(std::int64_t length, std::uint32_t seed) {
  std::mt19937 random(seed);
  Text text(length);
  for (Token& token : text) token = static_cast<Token>(10 + random() % 100'000);
  return text;
}

// The model continues each request as its `whole` text does.
struct Simulation {
  void add(const Text& whole, std::int64_t prompt_length, std::vector<Token> end_tokens = {}) {
    const auto id = static_cast<RequestId>(wholes.size());
    wholes.push_back(whole);
    texts.emplace_back(whole.begin(), whole.begin() + prompt_length);
    scheduler.add(id, {texts.back(), {}, std::ssize(whole) - prompt_length, std::move(end_tokens)});
  }

  std::vector<Segment> round() {
    scheduler.admit(limits, [](RequestId, const Text&) { return 0; });
    for (std::vector<Segment> drafts; !(drafts = scheduler.plan_draft_step()).empty();) {
      std::vector<std::vector<Choice>> choices;
      for (const Segment& draft : drafts) {
        const Text& whole = wholes[draft.request];
        for (std::size_t seen = draft.tokens.size() - draft.logit_rows + 1; seen <= draft.tokens.size(); ++seen) {
          const bool is_right = std::bernoulli_distribution(agreement)(random);
          const bool is_near = !is_right && std::bernoulli_distribution(0.6)(random);
          // After a wrong token its guesses are worthless.
          const Token right = draft.tokens[seen - 1] == whole[seen - 1] ? whole.at(seen) : 4;
          choices.push_back({{is_right ? right : 1, 0.7F}, {is_near ? right : 2, 0.2F}, {3, 0.01F}});
        }
      }
      scheduler.note_draft_step(choices, draft_seconds);
      seconds += draft_seconds;
    }
    std::vector<Segment> segments = scheduler.plan_pass();
    std::int64_t rows = 0;
    for (const Segment& segment : segments) {
      rows += segment.rows();
      Text& text = texts[segment.request];
      for (Acceptance last{Verdict::kNextRow}; segment.logit_rows > 0 && last.verdict == Verdict::kNextRow;) {
        // A row's logits hold only if it saw the true tokens.
        Text seen = segment.tokens;
        if (last.next_row < segment.logit_rows) {
          seen.resize(seen.size() - segment.logit_rows + last.next_row + 1);
        } else {
          const Alternative& own = segment.alternatives.at(last.next_row - segment.logit_rows);
          seen.resize(own.position - segment.start + 1);
          seen.back() = own.token;
        }
        EXPECT_EQ(seen, Text(text.begin() + segment.start, text.end()));
        text.push_back(wholes[segment.request].at(text.size()));
        last = scheduler.accept(segment.request, text.back());
        if (last.verdict == Verdict::kEndToken || last.verdict == Verdict::kFullLength)
          scheduler.remove(segment.request);
      }
    }
    const double time = pass_seconds(static_cast<double>(rows)) * std::uniform_real_distribution(0.9, 1.1)(random);
    scheduler.end_round(time);
    seconds += segments.front().is_prompt ? 0 : time;
    return segments;
  }

  // Returns the time of decoding.
  double finish() {
    while (scheduler.waiting() > 0 || !scheduler.running().empty()) round();
    return std::exchange(seconds, 0);
  }

  Scheduler scheduler;
  PassLimits limits{.logit_rows = 64, .prompt_rows = 1000, .cache_tokens = 100'000};
  std::function<double(double rows)> pass_seconds = [](double rows) { return std::max(1.0, 0.2 + rows / 12); };
  double draft_seconds = 0.05;
  double agreement = 0.8;
  std::vector<Text> wholes;
  std::vector<Text> texts;
  std::mt19937 random{1};
  double seconds = 0;
};

std::vector<std::pair<RequestId, std::size_t>> sizes_of(const std::vector<Segment>& segments) {
  std::vector<std::pair<RequestId, std::size_t>> sizes;
  sizes.reserve(segments.size());
  for (const Segment& segment : segments) sizes.emplace_back(segment.request, segment.tokens.size());
  return sizes;
}
using Sizes = decltype(sizes_of({}));

TEST(Lookup, ProposesWhatFollowedTheLongestMatchAndGoesOnAfterAnEdit) {
  detail::Lookup lookup;
  const auto add = [&](const Text& tokens) {
    for (const Token token : tokens) lookup.append(token);
    return lookup.propose(3);
  };
  EXPECT_EQ(add({1, 2, 3, 4, 5, 6, 7, 8, 9, 7, 20, 2, 30}), Text{});
  EXPECT_EQ(add({1, 2}), (Text{3, 4, 5}));
  EXPECT_EQ(lookup.match(), 2);
  EXPECT_EQ(lookup.propose_after(Text{3, 4}, 2), std::pair(Text{5, 6}, std::int64_t{4}));
  EXPECT_EQ(lookup.propose(3), (Text{3, 4, 5}));
  // The newest 7 was followed by 20.
  EXPECT_EQ(add({3, 4, 5, 66, 7}), (Text{8, 9, 7}));
  EXPECT_EQ(add({50, 51, 50}), (Text{51, 50, 51}));
}

TEST(Scheduler, AFinishedRequestMakesRoomAndALongPromptComesInPieces) {
  Simulation run;
  run.limits.logit_rows = 2;
  run.limits.prompt_rows = 10;
  run.add(random_text(6, 1), 4);
  run.add(random_text(40, 2), 25);
  run.add(random_text(9, 3), 3);
  EXPECT_EQ(sizes_of(run.round()), (Sizes{{0, 4}, {1, 6}}));
  const std::vector<Segment> second = run.round();
  EXPECT_EQ(sizes_of(second), (Sizes{{0, 1}, {1, 10}}));
  EXPECT_EQ(second[1].logit_rows, 0);
  EXPECT_EQ(sizes_of(run.round()), (Sizes{{1, 9}, {2, 1}}));
  run.finish();
  EXPECT_EQ(run.texts, run.wholes);
}

TEST(Scheduler, ARequestWaitsForABeginningThatItSharesAndForRoomInTheCache) {
  Simulation run;
  run.limits.cache_tokens = 250;
  run.add(random_text(110, 1), 100);
  run.add(random_text(120, 1), 105);
  run.add(random_text(200, 2), 150);
  EXPECT_EQ(run.round().size(), 1);
  EXPECT_EQ(run.round().size(), 2);
  EXPECT_EQ(run.scheduler.waiting(), 1);
}

TEST(Scheduler, AWaveBeginsTogetherEndsBeforeTheNextAndGetsNoDrafts) {
  Simulation run;
  run.limits.in_waves = true;
  run.limits.can_pad = false;
  run.scheduler.use_drafts(false, true);
  for (const int length : {6, 10}) run.add(random_text(length, length), 5);
  run.add(random_text(9, 9), 4);
  for (const Sizes& wanted :
       {Sizes{{0, 5}, {1, 5}}, Sizes{{1, 1}}, Sizes{{1, 1}}, Sizes{{1, 1}}, Sizes{{1, 1}}, Sizes{{2, 4}}}) {
    EXPECT_EQ(sizes_of(run.round()), wanted);
  }
}

TEST(Scheduler, AnEndTokenInsideADraftEndsTheText) {
  Simulation run;
  run.scheduler.use_drafts(false, true);
  run.agreement = 1;
  const Text whole = random_text(60, 1);
  run.add(whole, 5, {whole[30]});
  run.finish();
  EXPECT_EQ(run.texts[0], Text(whole.begin(), whole.begin() + 31));
}

// 200 tokens, and then so many copies with edits.
Text edited_copies(int copies) {
  Text text = random_text(200, 1);
  for (int i = 0; i < 200 * copies; ++i) text.push_back(i % 23 == 20 ? 200'000 + i : text[i]);
  return text;
}

TEST(Drafts, AModelThatChecksLookUpInOneStepBeatsEitherAlone) {
  const auto seconds = [](bool from_lookup, bool from_model, double agreement) {
    Simulation run;
    run.scheduler.use_drafts(from_lookup, from_model);
    run.pass_seconds = [](double rows) { return 1 + rows / 100; };
    run.limits.draft.logit_rows = 64;
    run.agreement = agreement;
    run.add(edited_copies(5), 200);
    const double taken = run.finish();
    EXPECT_EQ(run.texts, run.wholes);
    return taken;
  };
  const double lookup = seconds(true, false, 1);
  EXPECT_LT(seconds(true, true, 0.99), 0.8 * std::min(lookup, seconds(false, true, 0.99)));
  // One that is mostly wrong must not spoil what look-up knows.
  EXPECT_LT(seconds(true, true, 0.3), 1.1 * lookup);
}

TEST(PassCosts, OneUnluckyPassDoesNotMakeLargerOnesDear) {
  PassCosts costs;
  for (const auto& [rows, seconds] : {std::pair(1, 0.5), {3, 0.9}, {8, 0.55}, {16, 0.7}}) costs.note(rows, seconds);
  EXPECT_DOUBLE_EQ(costs.seconds(3), 0.55);
  EXPECT_DOUBLE_EQ(costs.seconds(12), 0.625);
}

TEST(Drafts, CopyingWithEditsIsQuick) {
  Simulation run;
  run.scheduler.use_drafts(true, false);
  run.add(edited_copies(1), 200);
  EXPECT_LT(run.finish(), 200 / 3.5);
  EXPECT_EQ(run.texts, run.wholes);
}

TEST(Drafts, MatchesThatSayNothingCostLittleEvenWhereRowsAreDear) {
  Simulation run;
  run.scheduler.use_drafts(true, false);
  run.pass_seconds = [](double rows) { return rows; };
  Text noise = random_text(420, 2);
  for (Token& token : noise) token %= 12;
  run.add(noise, 20);
  EXPECT_LT(run.finish(), 400 * 1.05);
  EXPECT_EQ(run.texts, run.wholes);
}

TEST(Drafts, TheirLengthComesNearTheBestFixedOne) {
  for (const double agreement : {0.5, 0.8, 0.95}) {
    Simulation run;
    run.scheduler.use_drafts(false, true);
    run.agreement = agreement;
    double best = 1;
    for (int length = 1; length <= kMostDraftTokens; ++length) {
      const double tokens = (1 - std::pow(agreement, length + 1)) / (1 - agreement);
      best = std::min(best, (run.pass_seconds(length + 1) + length * run.draft_seconds) / tokens);
    }
    run.add(random_text(2010, 1), 10);
    EXPECT_LT(run.finish() / 2000, 1.12 * best) << agreement;
    EXPECT_EQ(run.texts, run.wholes);
  }
}

TEST(Drafts, RunnersUpFillTheRowsThatCostNothing) {
  double seconds[2] = {};
  for (const bool can_branch : {false, true}) {
    Simulation run;
    run.scheduler.use_drafts(false, true);
    run.agreement = 0.5;
    run.limits.can_branch = can_branch;
    run.add(random_text(1010, 1), 10);
    seconds[can_branch ? 1 : 0] = run.finish();
    EXPECT_EQ(run.texts, run.wholes);
  }
  EXPECT_LT(seconds[1], 0.85 * seconds[0]);
}

TEST(Drafts, OnlyTextsWithinItsContextGetTheModel) {
  Simulation run;
  run.scheduler.use_drafts(false, true);
  run.limits.draft.context_tokens = 90;
  run.agreement = 1;
  run.add(random_text(60, 1), 10);
  run.add(random_text(150, 2), 100);
  while (run.texts[0] != run.wholes[0]) run.round();
  EXPECT_LT(run.texts[1].size(), 115);
  EXPECT_FALSE(run.scheduler.wants_draft_model());
}

TEST(Drafts, AModelThatLosesIsGivenUpAndTriedAgainLater) {
  Simulation run;
  run.scheduler.use_drafts(false, true);
  // As for a mixture, where each row needs experts of its own.
  run.pass_seconds = [](double rows) { return 0.15 + 0.85 * rows; };
  run.draft_seconds = 0.2;
  run.agreement = 0.6;
  run.add(random_text(110, 1), 10);
  for (int i = 0; i < 80; ++i) run.round();
  EXPECT_FALSE(run.scheduler.wants_draft_model());
  EXPECT_LT(run.finish(), 100 * 1.05);

  run.pass_seconds = [](double) { return 1; };
  run.agreement = 0.9;
  run.add(random_text(1010, 2), 10);
  EXPECT_LT(run.finish(), 1000 * 0.7);
}

}  // namespace
}  // namespace headrace::internal

// How many tokens are worth drafting, from what passes have cost and how often drafts were right. Not thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace headrace {

// The time of a pass by its number of rows. It is flat while a disk sets the pace, and steep for a mixture.
class PassCosts {
 public:
  void note(std::int64_t rows, double seconds);
  // Call it once a round. Old times are forgotten, so that a slow moment does not rule a size out for ever.
  void age();

  // Whether about this many rows have been timed.
  bool knows(std::int64_t rows) const;
  std::int64_t most_rows() const;
  // Never less for more rows, and zero if nothing is known. Beyond what is known it is hopeful.
  double seconds(std::int64_t rows) const;

 private:
  struct Sample {
    std::int64_t rows;
    double seconds;
    std::int64_t round;
  };
  static const Sample& typical(const std::deque<Sample>& samples);
  void draw_curve();

  std::map<int, std::deque<Sample>> by_size_;  // The last few, for sizes that are about 1.4 times apart.
  std::vector<Sample> curve_;                  // One for each of those sizes.
  std::int64_t round_ = 0;
};

// How often something has come true lately.
class Chance {
 public:
  Chance(double expected) : expected_(expected) {}  // Not explicit, so that a list of numbers makes a table.
  double value() const { return (hits_ + kWeightOfExpected * expected_) / (tries_ + kWeightOfExpected); }
  void note(bool came_true);
  void fade();

 private:
  static constexpr double kWeightOfExpected = 3;
  double expected_;
  double hits_ = 0;
  double tries_ = 0;
};

// A drafted token is accepted only if all before it are. So its `odds` are the product of their chances and its own.
class DraftPolicy {
 public:
  // The chance that the text goes on as it did after an earlier run of `match` equal tokens.
  double lookup_chance(std::int64_t match) const { return lookup_[lookup_class(match)].value(); }
  // The chance that a draft model's token is right, if it gave it this probability.
  double model_chance(float confidence) const { return model_[model_class(confidence)].value(); }
  // The same for one of its runners-up.
  double alternative_chance(float confidence) const { return alternatives_[alternative_class(confidence)].value(); }

  // Whether a pass for so many requests may check drafts. Now and then one must not, to learn what drafts save.
  bool may_draft(std::int64_t requests) const { return passes_.knows(requests); }
  // Whether to run the draft model although look-up has a draft of these odds. Its first step would have `step_rows`
  // for each request, and check as many of look-up's tokens less one.
  bool prefers_model(std::span<const double> odds, std::int64_t step_rows, std::int64_t requests) const;
  // The seconds that each of so many requests would save if the draft model went on from `drafted` tokens, of which the
  // last has these odds.
  double model_gain(std::int64_t drafted, double odds, std::int64_t requests) const;
  // How many of each request's guesses to check, likeliest first, in all no more than `most_tokens`.
  std::vector<std::int64_t> choose_lengths(std::span<const std::vector<double>> odds, std::int64_t most_tokens) const;

  void note_lookup(std::int64_t match, bool was_right) { lookup_[lookup_class(match)].note(was_right); }
  void note_model(float confidence, bool was_right);
  void note_alternative(float confidence, bool was_right) {
    alternatives_[alternative_class(confidence)].note(was_right);
  }
  // There is no time for a step in which the draft model had much to catch up with.
  void note_model_step(std::int64_t rows, std::optional<double> seconds);
  // A round is a draft and the pass that checks it.
  void note_round(std::int64_t rows, double pass_seconds, std::int64_t tokens);

  // Whether the draft model has run lately, and so deserves its memory.
  bool uses_model() const;
  void forget_model();

 private:
  static std::size_t lookup_class(std::int64_t match);
  static std::size_t model_class(float confidence);
  static std::size_t alternative_class(float confidence);
  // What a token costs as things are going, which is what one more is worth.
  double token_seconds(std::int64_t requests) const;
  std::int64_t most_drafted(std::int64_t requests) const;
  // The seconds that each request would save with a draft of these odds, cut to the best length.
  double lookup_gain(std::span<const double> odds, std::int64_t requests) const;

  PassCosts passes_;
  PassCosts model_steps_;
  std::array<Chance, 7> lookup_{0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9};
  std::array<Chance, 5> model_{0.3, 0.5, 0.65, 0.8, 0.95};
  std::array<Chance, 5> alternatives_{0.02, 0.06, 0.12, 0.2, 0.3};
  Chance model_overall_{0.75};
  std::int64_t rounds_without_model_ = 0;
  double drafting_seconds_ = 0;  // In this round.
  // Sums over the last rounds.
  double recent_seconds_ = 0;
  double recent_tokens_ = 0;
};

}  // namespace headrace

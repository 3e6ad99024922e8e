#include "kernels/trial.h"

#include <gtest/gtest.h>

namespace headrace {
namespace {

// Returns how many calls of one period took the second way. Every fourth call is ten times as fast in either way.
std::uint32_t run_period(Trial& trial, double first_seconds, double second_seconds) {
  std::uint32_t count = 0;
  for (std::uint32_t call = 0; call < Trial::kPeriod; ++call) {
    const bool second = trial.takes_second_way();
    count += second ? 1 : 0;
    trial.note(call % 4 == 0 ? 10 : 1, second ? second_seconds : first_seconds);
  }
  return count;
}

TEST(Trial, FollowsTheFasterWayAsThatChanges) {
  Trial trial;
  EXPECT_EQ(run_period(trial, 1.1, 1), Trial::kPeriod - Trial::kTimedCalls / 2);
  EXPECT_EQ(run_period(trial, 1, 1.1), Trial::kTimedCalls / 2);
  EXPECT_EQ(run_period(trial, 1.1, 1), Trial::kPeriod - Trial::kTimedCalls / 2);
}

}  // namespace
}  // namespace headrace

#include "plan/core_sharing.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace headrace {
namespace {

// A machine on which a megabyte takes so many seconds to read and to compute on, with all threads and with one.
struct Machine {
  double read[2];
  double compute[2];
};

// The share of a long run's steps that were computed on one thread.
double share_alone(CoreSharing& cores, const Machine& machine) {
  constexpr int kSteps = 20'000;
  int alone = 0;
  for (int step = 0; step < kSteps; ++step) {
    const int way = cores.computes_alone() ? 1 : 0;
    alone += way;
    const double read = machine.read[way];
    cores.note_step(1'000'000, read > 0, std::max(0.0, read - machine.compute[way]), machine.compute[way]);
  }
  return static_cast<double>(alone) / kSteps;
}

TEST(CoreSharing, FreesTheCoresWhereThatMakesTheDiskFasterUntilTheDiskKeepsUp) {
  CoreSharing cores;
  EXPECT_GT(share_alone(cores, {{1.6e-3, 1e-3}, {2e-4, 4e-4}}), 0.9);
  EXPECT_LT(share_alone(cores, {{0, 0}, {2e-4, 4e-4}}), 0.05);
}

TEST(CoreSharing, StaysOnOneThreadThatNeverWaitsWhileThatIsFaster) {
  CoreSharing cores;
  EXPECT_GT(share_alone(cores, {{1.6e-3, 1e-3}, {6e-4, 1.2e-3}}), 0.9);
  EXPECT_LT(share_alone(cores, {{1e-4, 1e-4}, {6e-4, 1.2e-3}}), 0.2);
}

TEST(CoreSharing, ChoosesApartForFewAndForMoreRows) {
  CoreSharingByRows cores;
  EXPECT_GT(share_alone(*cores.of(5), {{1.6e-3, 1e-3}, {4e-4, 8e-4}}), 0.9);
  EXPECT_LT(share_alone(*cores.of(16), {{1.6e-3, 1e-3}, {1e-3, 2e-3}}), 0.1);
  EXPECT_EQ(cores.of(1), cores.of(4));
  EXPECT_NE(cores.of(4), cores.of(5));
  EXPECT_NE(cores.of(8), cores.of(9));
  EXPECT_EQ(cores.of(17), nullptr);
}

TEST(CoreSharing, KeepsAllThreadsWhereOneIsSlower) {
  CoreSharing many_cores;
  EXPECT_LT(share_alone(many_cores, {{1e-3, 1e-3}, {1e-4, 1.6e-3}}), 0.1);
  CoreSharing slower_reads;
  EXPECT_LT(share_alone(slower_reads, {{1e-3, 1.2e-3}, {2e-4, 4e-4}}), 0.1);
}

}  // namespace
}  // namespace headrace

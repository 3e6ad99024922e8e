// Rounds whose transfers go on while the ranks compute. The order of events shows it, so nothing here is timed.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "headrace/error.h"
#include "headrace/shard.h"
#include "support/errors.h"
#include "support/reference.h"
#include "train/thread_ranks.h"

namespace headrace::testing {
namespace {

using Shards = std::vector<std::shared_ptr<Shard>>;
using SharedRanks = std::shared_ptr<Ranks>;

constexpr int kUnits = 12;
constexpr std::int64_t kLargest = 600 + 6 * kUnits;

// The size of a transfer tells which unit it is of.
std::int64_t size_of(int unit) { return 600 + 6 * unit; }

std::vector<float> values_of(const Weight& weight) {
  std::vector<float> values(element_count(weight.layout().shape));
  weight.read(0, std::ssize(values), values.data(), DType::kF32, {});
  return values;
}

std::vector<float> summed_gradient(Shard& shard) {
  const Slice& sums = shard.state().gradient();
  const auto* const first = reinterpret_cast<const float*>(sums.memory.get());
  return shard.state().has_gradient() ? std::vector(first, first + sums.size) : std::vector<float>();
}

void set_values(Ranks& ranks, Shard& shard, int seed) {
  const std::vector<float> values = random_floats(element_count(shard.layout().shape), seed);
  const Weight weight =
      ranks.store().add({"", shard.layout().shape}, {memory_extent(std::as_bytes(std::span(values)), {})});
  shard.scatter(&weight, DType::kF32, 0, false, 1);
  Shard::publish(ranks, {{&shard}});
}

Shards model_on(const SharedRanks& ranks, std::int64_t bucket) {
  ranks->gather_bucket = ranks->reduce_bucket = bucket;
  Shards shards;
  for (int unit = 0; unit < kUnits; ++unit) {
    set_values(*ranks, *shards.emplace_back(Shard::create(ranks, {std::to_string(unit), {size_of(unit)}})), unit);
  }
  return shards;
}

std::weak_ptr<const void> reduce(Shard& shard, int seed) {
  const auto values = std::make_shared<std::vector<float>>(random_floats(element_count(shard.layout().shape), seed));
  shard.reduce({reinterpret_cast<const std::byte*>(values->data()), values}, 1);
  return values;
}

class Overlap : public ::testing::Test {
 protected:
  void SetUp() override { setenv("HEADRACE_SHARED_MEMORY", "0", 1); }
  void TearDown() override { unsetenv("HEADRACE_SHARED_MEMORY"); }
};

TEST_F(Overlap, TheNextUnitIsOnItsWayWhileOneIsUsed) {
  // With a bucket of one value, every unit is larger than the bucket.
  for (const std::int64_t bucket : {1, 1000}) {
    on_ranks(2, true, [&](const SharedRanks& ranks, ThreadCollective& wire) {
      const Shards shards = model_on(ranks, bucket);
      for (const auto& shard : shards) shard->gathered();
      ranks->wait(Waiting::kForward);
      const std::size_t before = wire.begun.size();
      for (int unit = 0; unit < kUnits; ++unit) {
        EXPECT_EQ(values_of(shards[unit]->gathered()), random_floats(size_of(unit), unit));
        if (unit + 1 < kUnits) {
          EXPECT_EQ(wire.begun.at(before + unit + 1), size_of(unit + 1) / 2 * sizeof(float));
        }
        EXPECT_EQ(wire.ended, before + unit + 1);
      }
      ranks->wait(Waiting::kForward);
      EXPECT_EQ(wire.begun.size(), before + kUnits) << "Nothing is fetched twice, or for the pass after a wait.";
    });
  }
}

TEST_F(Overlap, APassThatRecomputesIsFetchedAheadToo) {
  on_ranks(2, true, [&](const SharedRanks& ranks, ThreadCollective& wire) {
    const Shards shards = model_on(ranks, 1);
    for (int step = 0; step < 2; ++step) {
      int misses = 0;
      const auto use = [&](int unit) {
        const std::size_t begun = wire.begun.size();
        shards[unit]->gathered();
        misses += wire.ended > begun ? 1 : 0;
      };
      for (int unit = 0; unit < kUnits; ++unit) use(unit);
      ranks->wait_before_backward();
      ranks->note_backward();
      for (int block = kUnits - 3; block >= 0; block -= 3) {
        for (const int layer : {0, 1, 2, 1, 0}) use(block + layer);
      }
      ranks->wait(Waiting::kBackward);
      EXPECT_TRUE(step == 0 ? misses > kUnits : misses == 1) << misses;
    }
  });
}

TEST_F(Overlap, ATiedUnitIsFetchedOnceForBothEndsOfAPassAndForTheStartOfTheBackwardOne) {
  on_ranks(2, true, [&](const SharedRanks& ranks, ThreadCollective& wire) {
    const Shards shards = model_on(ranks, 1);
    for (int step = 0; step < 2; ++step) {
      const auto before = std::ssize(wire.begun);
      for (int use = 0; use <= kUnits; ++use) shards[use % kUnits]->gathered();
      ranks->wait_before_backward();
      ranks->note_backward();
      for (int use = kUnits; use > 0; --use) shards[use % kUnits]->gathered();
      ranks->wait(Waiting::kBackward);
      EXPECT_EQ(std::count(wire.begun.begin() + before, wire.begun.end(), size_of(0) / 2 * sizeof(float)), 2 - step);
    }
  });
}

TEST_F(Overlap, GradientsTravelBehindThePassInBoundedMemoryAndAreAddedInRankOrder) {
  on_ranks(3, true, [&](const SharedRanks& ranks, ThreadCollective& wire) {
    const Shards shards = model_on(ranks, 500);
    std::vector<std::weak_ptr<const void>> gradients;
    for (int pass = 0; pass < 2; ++pass) {
      for (int unit = 0; unit < kUnits; ++unit) {
        gradients.push_back(reduce(*shards[unit], 100 * pass + 10 * ranks->rank() + unit));
        EXPECT_GT(wire.begun.size(), wire.ended);
        EXPECT_LE(std::ranges::count(gradients, false, &std::weak_ptr<const void>::expired), 2);
      }
    }
    ranks->wait(Waiting::kBackward);
    for (int unit = 0; unit < kUnits; ++unit) {
      std::vector<float> sums(size_of(unit));
      for (const int seed : {0, 10, 20, 100, 110, 120}) {
        std::ranges::transform(sums, random_floats(sums.size(), seed + unit), sums.begin(), std::plus());
      }
      const auto [first, end] = shards[unit]->range(ranks->rank());
      EXPECT_EQ(summed_gradient(*shards[unit]), std::vector(sums.begin() + first, sums.begin() + end));
    }
  });
}

TEST_F(Overlap, AGradientOnItsWayIsDiscardedToo) {
  on_ranks(2, true, [&](const SharedRanks& ranks, ThreadCollective&) {
    const Shards shards = model_on(ranks, 1);
    reduce(*shards[0], 0);
    shards[0]->discard_gradient();
    ranks->meet("step");
    EXPECT_FALSE(shards[0]->state().has_gradient());
  });
}

TEST_F(Overlap, RanksThatGoTheirOwnWaysGetTheNewestValuesInBoundedMemory) {
  constexpr std::int64_t kBucket = 700;
  on_ranks(3, true, [&](const SharedRanks& ranks, ThreadCollective& wire) {
    const Shards shards = model_on(ranks, kBucket);
    std::vector<int> seeds(kUnits);
    std::iota(seeds.begin(), seeds.end(), 0);
    std::mt19937 random(ranks->rank());
    for (int step = 0; step < 60; ++step) {
      for (auto passes = random() % 3; passes > 0; --passes) {
        for (int unit = 0; unit < kUnits; unit += random() % 8 == 0 ? 3 : 1) {
          EXPECT_EQ(values_of(shards[unit]->gathered()), random_floats(size_of(unit), seeds[unit]));
          // Each unit that is on its way has a receive from each of the two other ranks.
          auto held = static_cast<std::int64_t>(wire.begun.size() - wire.ended) / 2;
          for (const auto& shard : shards) held += shard->is_gathered() ? 1 : 0;
          EXPECT_LE(held * size_of(0), 2 * kBucket + 3 * kLargest);
        }
        random() % 2 == 0 ? ranks->wait_before_backward() : ranks->wait(Waiting::kForward);
      }
      ranks->meet("an edit");
      EXPECT_EQ(wire.begun.size(), wire.ended);
      set_values(*ranks, *shards[step % kUnits], seeds[step % kUnits] = 100 + step);
    }
  });
}

TEST_F(Overlap, AModelMayBeDeletedWhileItsUnitsAreOnTheirWay) {
  on_ranks(2, true, [&](const SharedRanks& ranks, ThreadCollective& wire) {
    Shards shards = model_on(ranks, 1);
    for (const auto& shard : shards) shard->gathered();
    ranks->wait(Waiting::kForward);
    shards[0]->gathered();
    shards[1]->gathered();
    reduce(*shards[0], 0);
    EXPECT_GT(wire.begun.size(), wire.ended);
    const std::weak_ptr<Shard> arriving = shards[2];
    shards.clear();
    EXPECT_TRUE(arriving.expired());
    ranks->wait(Waiting::kExit);
    EXPECT_EQ(wire.begun.size(), wire.ended);
  });
}

TEST_F(Overlap, ARankThatCannotTakeAGradientRefusesToGoOn) {
  on_ranks(2, true, [&](const SharedRanks& ranks, ThreadCollective&) {
    Shards shards = model_on(ranks, 1);
    if (ranks->rank() == 0) {
      reduce(*shards[0], 0);
      return;
    }
    shards.clear();
    for (int call = 0; call < 2; ++call) {
      EXPECT_TRUE(throws<HeadraceError>([&] { ranks->meet("step"); }, {"a model that rank 1 has deleted"}));
    }
  });
}

TEST_F(Overlap, ARankThatFallsSilentInATransferIsNamedInEveryLaterCall) {
  on_ranks(2, true, [&](const SharedRanks& ranks, ThreadCollective& wire) {
    const Shards shards = model_on(ranks, 1);
    reduce(*shards[0], 0);
    wire.silence = {1 - ranks->rank(), false};
    const std::string message = "Rank " + std::to_string(1 - ranks->rank()) + " is gone";
    EXPECT_TRUE(throws<HeadraceError>([&] { ranks->wait(Waiting::kBackward); }, {message}));
    EXPECT_TRUE(ranks->is_broken());
    EXPECT_TRUE(throws<HeadraceError>([&] { shards[1]->gathered(); }, {message}));
  });
}

}  // namespace
}  // namespace headrace::testing

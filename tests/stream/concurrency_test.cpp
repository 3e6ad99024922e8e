// One store under several threads, and across fork.
#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <random>
#include <thread>

#include "support/scratch_folder.h"
#include "support/test_weight.h"

namespace headrace::testing {
namespace {

void use_at_random(WeightStore& store, const std::vector<TestWeight>& blocks, std::mt19937& random) {
  const TestWeight& block = blocks[random() % blocks.size()];
  std::vector<float> values(block.columns);
  switch (random() % 5) {
    case 0: {
      const TestWeight& other = blocks[random() % blocks.size()];
      const std::vector<LeaseRequest> requests{{&block.weight}, {&other.weight, DType::kF32, 5, 100}};
      store.with_leases(requests, {}, [&](const std::vector<Lease>& leases) {
        EXPECT_TRUE(block.holds(leases[0].bytes()) && other.holds(leases[1].bytes(), 5));
      });
      break;
    }
    case 1: {
      const auto row = static_cast<std::int64_t>(random() % block.rows);
      block.weight.gather({&row, 1}, values.data(), DType::kF32, {});
      EXPECT_TRUE(block.holds(std::as_bytes(std::span(values)), row * block.columns));
      break;
    }
    case 2: {
      const Weight copy =
          store.add(block.weight.layout(), [&](std::int64_t first_row, std::int64_t, std::span<std::byte> rows) {
            std::memcpy(rows.data(), block.stored.bytes.data() + first_row * block.columns * 4, rows.size());
          });
      copy.read(1000, block.columns, values.data(), DType::kF32, {});
      EXPECT_TRUE(block.holds(std::as_bytes(std::span(values)), 1000));
      break;
    }
    default:
      EXPECT_TRUE(block.multiplies());
  }
}

TEST(Concurrency, ThreadsShareABudgetThatHoldsOneLease) {
  const ScratchFolder folder;
  for (const std::uint64_t budget : {90'000, 300'000}) {
    WeightStore store({budget, IoMode::kAuto, folder.path()});
    const std::vector<TestWeight> blocks = equal_blocks(store, 6, {128, 128});
    blocks[0].source->cached = true;
    std::vector<std::jthread> threads;
    for (std::uint32_t seed = 0; seed < 4; ++seed) {
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        for (int i = 0; i < (exhaustive() ? 3000 : 150); ++i) EXPECT_NO_THROW(use_at_random(store, blocks, random));
      });
    }
    threads.clear();
  }
}

TEST(Concurrency, ReadsThatFailOrLagInMidPassCostOnlyTheirOwnOperation) {
  const ScratchFolder folder;
  std::atomic<bool> is_faulty = true;
  std::atomic<int> reads = 0;
  std::atomic<int> failures = 0;
  WeightStore store({300'000, IoMode::kAuto, folder.path()});
  const std::vector<TestWeight> blocks = equal_blocks(store, 6, {128, 128});
  blocks[0].source->cached = true;
  for (const TestWeight& block : blocks) {
    block.source->before_read = [&] {
      const int number = ++reads;
      if (number % 37 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(number % 370 == 0 ? 120 : 2));
      if (is_faulty && number % 23 == 0) throw CheckpointError("Input/output error.");
    };
  }
  std::vector<std::jthread> threads;
  for (std::uint32_t seed = 0; seed < 8; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int i = 0; i < (exhaustive() ? 1000 : 60); ++i) {
        try {
          use_at_random(store, blocks, random);
        } catch (const CheckpointError&) {
          ++failures;
        }
      }
    });
  }
  threads.clear();
  is_faulty = false;
  EXPECT_GT(failures, 0);
  // Only a store in which nothing was left pinned has room for these.
  const std::vector<LeaseRequest> most{
      {&blocks[0].weight}, {&blocks[1].weight}, {&blocks[2].weight}, {&blocks[3].weight}};
  EXPECT_TRUE(blocks[3].holds(store.lease(most, {})[3].bytes()));
  for (const TestWeight& block : blocks) EXPECT_TRUE(block.multiplies());
}

// The thread sanitizer cannot start threads in the child of a threaded process. The address sanitizer's allocator,
// unlike glibc's, stays locked in the child if a reader thread was inside it at the fork.
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
TEST(Concurrency, AForkedChildGoesOnWhileTheParentReplacesItsWeights) {
  const ScratchFolder folder;
  WeightStore store({200'000, IoMode::kAuto, folder.path()});
  std::vector<TestWeight> blocks = equal_blocks(store, 6, {128, 128});
  std::vector<TestWeight> spilled = equal_blocks(store, 4, {128, 128});
  const auto copy_into_store = [&](TestWeight& block) {
    block.weight = store.add_converted(block.weight.layout(), block.weight, {}).weight;
  };
  for (int round = 0; round < 10; ++round) {
    for (TestWeight& block : spilled) copy_into_store(block);
    // Leaves reads in flight.
    ASSERT_TRUE(blocks[round % 6].multiplies(blocks[0].as_linear(), 8, {2}));
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      usleep(20'000);
      bool right = true;
      for (TestWeight& block : spilled) copy_into_store(block);
      for (const TestWeight& block : spilled) right = right && block.multiplies(block.as_linear(), 8, {2});
      for (const TestWeight& block : blocks) right = right && block.multiplies();
      _exit(right ? 0 : 1);
    }
    // Were the spill file reused, these would overwrite what the child reads.
    for (std::size_t i = 0; i < spilled.size(); ++i) {
      spilled[i] = TestWeight(store, {"other" + std::to_string(4 * round + i), {128, 128}});
      copy_into_store(spilled[i]);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
    for (const TestWeight& block : spilled) ASSERT_TRUE(block.multiplies());
  }
}

TEST(Concurrency, AForkedChildRegainsTheLeasesAndPanelsThatOtherThreadsHeld) {
  WeightStore store({100'000});
  const std::vector<TestWeight> blocks = equal_blocks(store, 2, {128, 128}, WeightUse::kWhole);
  std::promise<void> holds;
  std::promise<void> forked;
  std::thread other([&] {
    const LeaseRequest request{&blocks[0].weight};
    store.with_leases({&request, 1}, {}, [&](const std::vector<Lease>& /*leases*/) {
      store.add({"unfinished", {1, 128}}, [&](std::int64_t, std::int64_t, std::span<std::byte>) {
        holds.set_value();
        forked.get_future().wait();
      });
    });
  });
  holds.get_future().wait();
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    const LeaseRequest request{&blocks[1].weight};
    _exit(blocks[1].holds(store.lease({&request, 1}, {}).front().bytes()) ? 0 : 1);
  }
  forked.set_value();
  other.join();
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}
#endif

}  // namespace
}  // namespace headrace::testing

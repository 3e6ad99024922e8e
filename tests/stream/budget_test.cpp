// Stores that share a budget.
#include <algorithm>
#include <thread>

#include "headrace/internal/budgets.h"
#include "headrace/memory.h"
#include "support/errors.h"
#include "support/test_weight.h"
#include "support/watched_file_system.h"

namespace headrace::testing {
namespace {

constexpr std::uint64_t kBlockBytes = 128 * 128 * 4;

struct Model {
  Model(const Budget& budget, int count)
      : store({.io = IoMode::kDirect, .budget = budget}), blocks(equal_blocks(store, count, {128, 128})) {}

  // Returns the bytes that it read.
  std::uint64_t pass() const {
    const std::uint64_t before = store.stats().bytes_read;
    for (const TestWeight& block : blocks) EXPECT_TRUE(block.multiplies());
    return store.stats().bytes_read - before;
  }

  // A pass is charged for whatever is read ahead before it ends, which depends on timing. That evens out over many.
  std::uint64_t mean_pass() const {
    constexpr int kPasses = 16;
    std::uint64_t total = 0;
    for (int count = 0; count < kPasses; ++count) total += pass();
    return total / kPasses;
  }

  WeightStore store;
  std::vector<TestWeight> blocks;
};

TEST(Budget, MemoryGoesToTheModelInUse) {
  const Budget budget(16 * kBlockBytes);
  const Model first(budget, 12);
  std::optional<Model> second(std::in_place, budget, 12);
  for (const Model* model : {&first, &std::as_const(*second), &first}) {
    for (int pass = 0; pass < 4; ++pass) model->pass();
    EXPECT_EQ(model->pass(), 0);
    EXPECT_EQ(model->store.stats().held_bytes, 12 * kBlockBytes);
  }
  const StoreStats both = total_stats(std::vector{first.store, second->store, first.store});
  EXPECT_EQ(both.budget_bytes, budget.bytes());
  EXPECT_EQ(both.held_bytes, budget.stats().held_bytes);
  EXPECT_LE(both.peak_bytes, budget.bytes());

  second.reset();
  EXPECT_EQ(budget.stats().held_bytes, 12 * kBlockBytes);
  EXPECT_GE(budget.stats().bytes_read, both.bytes_read);
  EXPECT_GE(both.bytes_read, first.store.stats().bytes_read + 12 * kBlockBytes);
}

TEST(Budget, ModelsOnSeveralThreadsComeAndGo) {
  const Budget budget(3 * kBlockBytes);
  std::vector<std::thread> threads;
  threads.reserve(3);
  for (int thread = 0; thread < 3; ++thread) {
    threads.emplace_back([&] {
      for (int round = 0; round < 4; ++round) {
        Model model(budget, 4);
        Weight& weight = model.blocks[round].weight;
        weight = model.store.add_converted(weight.layout(), weight, {}).weight;
        for (int pass = 0; pass < 3; ++pass) model.pass();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(budget.stats().held_bytes, 0);
}

TEST(Budget, AModelThatCannotSpillStopsOnlyTheOperationsThatNeedItsMemory) {
  const Budget budget(16 * kBlockBytes);
  WatchedFileSystem disk;
  disk.before_change = [](std::string_view) { throw CheckpointError("The disk is full."); };
  WeightStore store({.file_system = &disk, .budget = budget});
  std::vector<TestWeight> edited = equal_blocks(store, 4, {128, 128});
  for (TestWeight& block : edited) block.weight = store.add_converted(block.weight.layout(), block.weight, {}).weight;

  Model other(budget, 30);
  for (int pass = 0; pass < 4; ++pass) other.pass();
  const auto reserve = [&] { reserve_memory(other.store, 14 * kBlockBytes, "a cache"); };
  EXPECT_TRUE(throws<CheckpointError>(reserve, {"full"}));
  disk.before_change = [](std::string_view) {};
  reserve();
  for (const TestWeight& block : edited) EXPECT_TRUE(block.multiplies());
}

TEST(Budget, StoresWithNoBudgetShareOneThatEndsWithTheLast) {
  {
    WeightStore first;
    EXPECT_EQ(first.budget(), WeightStore().budget());
    EXPECT_NE(first.budget(), WeightStore({1 << 20}).budget());
    EXPECT_TRUE(TestWeight(first, {"w", {128, 128}}).multiplies());
    EXPECT_EQ(Budget::by_default().stats().bytes_read, kBlockBytes);
  }
  EXPECT_EQ(Budget::by_default().stats().bytes_read, 0);
  EXPECT_TRUE(
      throws<ArgumentError>([] { WeightStore({.budget_bytes = 1 << 20, .budget = Budget(1 << 20)}); }, {"both"}));
}

TEST(Budget, AFavouredModelStaysWhileItIsIdleAndTheOthersRingFillsWhileItRuns) {
  const Budget budget(32 * kBlockBytes);
  Model large(budget, 60);
  Model draft(budget, 8);
  set_favoured(draft.store, true);
  draft.pass();
  for (int pass = 0; pass < 4; ++pass) large.pass();
  for (int pass = 0; pass < 4; ++pass) EXPECT_EQ(draft.pass(), 0);
  const std::uint64_t misses = large.store.stats().prefetch_misses;
  const std::uint64_t beside_draft = large.mean_pass();
  EXPECT_EQ(large.store.stats().prefetch_misses, misses);
  set_favoured(draft.store, false);
  for (int pass = 0; pass < 3; ++pass) large.pass();
  EXPECT_LT(large.mean_pass(), beside_draft - 4 * kBlockBytes);
}

TEST(Budget, AReservationDisplacesResidentsUntilItEnds) {
  const Budget budget(16 * kBlockBytes);
  Model model(budget, 12);
  model.store.load_resident();
  {
    const Lease reserved = reserve_memory(model.store, 7 * kBlockBytes, "a cache");
    std::ranges::fill(reserved.bytes(), std::byte{5});
    model.pass();
    EXPECT_GE(model.pass(), 3 * kBlockBytes);
    EXPECT_EQ(std::ranges::count(reserved.bytes(), std::byte{5}), 7 * kBlockBytes);
    EXPECT_TRUE(throws<BudgetError>([&] { reserve_memory(model.store, 10 * kBlockBytes, "more"); }, {"'more'"}));
  }
  model.pass();
  EXPECT_EQ(model.pass(), 0);
}

}  // namespace
}  // namespace headrace::testing

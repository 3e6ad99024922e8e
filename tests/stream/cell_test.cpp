// Cells: their ids, forks, products and atomic edits.
#include "headrace/internal/cell.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <latch>
#include <thread>

#include "support/scratch_folder.h"
#include "support/test_weight.h"

namespace headrace::testing {
namespace {

using internal::Cell;
using internal::EditLock;

constexpr std::int64_t kSide = 64;

void add_one(std::int64_t /*first*/, std::span<std::byte> bytes) {
  for (float& value : std::span(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float))) value += 1;
}

void add_one_to_row(Cell& cell, std::int64_t row) {
  cell.edit(row * kSide, (row + 1) * kSide, DType::kF32, add_one, {});
}

std::vector<float> values_of(const Cell& cell) {
  std::vector<float> values(element_count(cell.weight().layout().shape));
  cell.weight().read(0, std::ssize(values), values.data(), DType::kF32, {});
  return values;
}

class Cells : public ::testing::Test {
 protected:
  std::shared_ptr<Cell> cell_of(const TestWeight& source) {
    return std::make_shared<Cell>(store, source.weight.layout(), Cell::Contents{source.weight});
  }
  std::shared_ptr<Cell> zeros() {
    const std::vector<float> values(kSide * kSide);
    return cell_of(matrix)->successor({kSide, kSide}, std::as_bytes(std::span(values)), DType::kF32, {});
  }

  ScratchFolder folder;
  WeightStore store{{300'000, IoMode::kAuto, folder.path()}};
  TestWeight matrix{store, {"matrix", {kSide, kSide}, {DType::kBF16}}};
};

TEST_F(Cells, NeverShareAnId) {
  const internal::CellId gone = cell_of(matrix)->id();
  const auto cell = cell_of(matrix);
  EXPECT_NE(cell->id(), gone);
  EXPECT_NE(cell->fork()->id(), cell->id());
}

TEST_F(Cells, AWriteChangesItsRangeAndNoFork) {
  const auto cell = cell_of(matrix);
  const auto twin = cell->fork();
  const std::vector<float> written = random_floats(1000, 3);
  cell->write(70, std::as_bytes(std::span(written)), DType::kF32, std::nullopt, {});
  std::vector<float> expected(matrix.stored.values.begin(), matrix.stored.values.end());
  EXPECT_EQ(values_of(*twin), expected);
  std::ranges::copy(written, expected.begin() + 70);
  EXPECT_EQ(values_of(*cell), expected);
  EXPECT_THROW(cell->write(4000, std::as_bytes(std::span(written)), DType::kF32, std::nullopt, {}), RangeError);
}

TEST_F(Cells, AWriteOfEntriesChangesThoseAlone) {
  const TestWeight stack(store, {"stack", {6, 40, kSide}, {DType::kBF16}});  // An entry spans several panels.
  const auto cell = cell_of(stack);
  constexpr std::int64_t kLength = 40 * kSide;
  const std::vector<float> written = random_floats(3 * kLength, 3);
  const auto write = [&](const std::vector<std::int64_t>& entries) {
    cell->write_entries(entries, std::as_bytes(std::span(written)), DType::kF32, std::nullopt, {});
  };
  write({0, 1, 5});
  for (const Shape& wrong : {Shape{1, 1, 2}, {2, 1, 3}, {-1, 1, 2}, {1, 2, 6}, {1, 2}, {}}) {
    EXPECT_THROW(write(wrong), RangeError);
  }
  std::vector<float> expected(stack.stored.values.begin(), stack.stored.values.end());
  std::copy_n(written.begin(), 2 * kLength, expected.begin());
  std::copy_n(written.begin() + 2 * kLength, kLength, expected.begin() + 5 * kLength);
  EXPECT_EQ(values_of(*cell), expected);
}

TEST_F(Cells, RememberThatAnEditTookTheirScales) {
  const auto scaled = cell_of(TestWeight(store, {"scaled", {kSide, kSide}, {DType::kF8E4M3, true}}));
  const auto untouched = scaled->fork();
  const std::vector<float> few(3);
  EXPECT_TRUE(scaled->successor({3}, std::as_bytes(std::span(few)), DType::kF32, {})->contents().lost_scales);
  add_one_to_row(*scaled, 0);
  add_one_to_row(*scaled, 1);
  EXPECT_TRUE(scaled->fork()->contents().lost_scales);
  EXPECT_FALSE(untouched->contents().lost_scales);
  EXPECT_FALSE(zeros()->contents().lost_scales);
}

TEST_F(Cells, MultiplyWithABiasThatIsACell) {
  const TestWeight biases(store, {"biases", {2 * kSide}, {DType::kBF16}});
  const auto cell = cell_of(matrix);
  const auto bias = cell_of(biases);
  const std::vector<float> x = random_floats(kSide, 5);
  std::vector<float> y(kSide);
  const auto multiply = [&](const View& view) {
    return cell->multiply({x.data(), DType::kF32, 1, kSide}, view, {nullptr, bias.get(), 7},
                          {y.data(), DType::kF32, 1, kSide}, {});
  };
  EXPECT_FALSE(multiply({{kSide, kSide}, {0, 0}}));
  ASSERT_TRUE(multiply(matrix.as_linear()));
  auto expected = reference_product(x, matrix.stored.values, kSide, kSide, {1, kSide}, 0);
  for (std::int64_t i = 0; i < kSide; ++i) expected[i] += biases.stored.values[7 + i];
  EXPECT_LT(largest_difference(y, expected), 1e-4);
}

TEST_F(Cells, KeepEveryEditOfSeveralThreads) {
  const auto cell = zeros();
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (std::int64_t row = 0; row < kSide; ++row) {
        const auto slowly = [](std::int64_t first, std::span<std::byte> values) {
          std::this_thread::yield();
          add_one(first, values);
        };
        cell->edit(row * kSide, (row + 1) * kSide, DType::kF32, slowly, {});
      }
    });
  }
  threads.clear();
  EXPECT_EQ(values_of(*cell), std::vector<float>(kSide * kSide, 4));
}

TEST_F(Cells, AFailedEditChangesNothingAndFreesTheCell) {
  const auto cell = zeros();
  const auto fail_at_the_end = [](std::int64_t first, std::span<std::byte> values) {
    add_one(first, values);
    if (first + std::ssize(values) / 4 == kSide * kSide) throw std::runtime_error("It failed.");
  };
  EXPECT_THROW(cell->edit(0, kSide * kSide, DType::kF32, fail_at_the_end, {}), std::runtime_error);
  EXPECT_EQ(values_of(*cell), std::vector<float>(kSide * kSide));
  std::jthread([&] { add_one_to_row(*cell, 0); }).join();
  EXPECT_EQ(values_of(*cell)[0], 1);
}

TEST_F(Cells, AnEditInsideAnotherStandsAndTheOuterOneIsRefused) {
  const auto cell = zeros();
  const Cell::Version before = cell->version();
  const auto nested = [&](std::int64_t first, std::span<std::byte> values) {
    add_one(first, values);
    add_one_to_row(*cell, 1);
  };
  EXPECT_THROW(cell->edit(0, kSide, DType::kF32, nested, {}), ArgumentError);
  const std::vector<float> stale(kSide * kSide, 9);
  EXPECT_THROW(cell->write(0, std::as_bytes(std::span(stale)), DType::kF32, before, {}), ArgumentError);
  EXPECT_EQ(values_of(*cell)[0], 0);
  EXPECT_EQ(values_of(*cell)[kSide], 1);
}

TEST(EditLocks, AWaitCanBeInterruptedAndHoldsNothing) {
  const EditLock held({-1}, {});
  std::jthread([] {
    const Execution interrupted{.check_interrupt = [] { throw std::runtime_error("Interrupted."); }};
    EXPECT_THROW(EditLock({-2, -1}, interrupted), std::runtime_error);
  }).join();
  EXPECT_NO_THROW(EditLock({-2}, {.check_interrupt = [] { throw std::runtime_error("It had to wait."); }}));
}

TEST(EditLocks, OneOfTwoThreadsThatWouldWaitForEachOtherIsRefused) {
  std::latch both_hold(2);
  std::atomic<int> refused = 0;
  const auto nest = [&](internal::CellId outer, internal::CellId inner) {
    const EditLock first({outer}, {});
    both_hold.arrive_and_wait();
    try {
      const EditLock second({inner}, {});
    } catch (const ArgumentError&) {
      ++refused;
    }
  };
  std::jthread other(nest, -1, -2);
  nest(-2, -1);
  other.join();
  EXPECT_EQ(refused, 1);
}

// The thread sanitizer cannot start threads in the child of a threaded process.
#ifndef __SANITIZE_THREAD__
TEST_F(Cells, AForkedChildEditsWhatAnotherThreadWasEditing) {
  const auto cell = zeros();
  std::latch editing(1);
  std::latch forked(1);
  std::jthread editor([&] {
    const auto pause = [&](std::int64_t first, std::span<std::byte> values) {
      add_one(first, values);
      editing.count_down();
      forked.wait();
    };
    cell->edit(0, kSide, DType::kF32, pause, {});
  });
  editing.wait();
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(10);
    add_one_to_row(*cell, 1);
    const std::vector<float> values = values_of(*cell);
    ::_exit(values[0] == 0 && values[kSide] == 1 ? 0 : 1);
  }
  forked.count_down();
  editor.join();
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(values_of(*cell)[0], 1);
  EXPECT_EQ(values_of(*cell)[kSide], 0);
}
#endif

}  // namespace
}  // namespace headrace::testing

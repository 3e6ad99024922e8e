// Each result is compared with a count over every single value.
#include "headrace/internal/tiles.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace headrace::internal {
namespace {

Box whole(const Shape& sizes) {
  Box box;
  for (const std::int64_t size : sizes) box.emplace_back(0, size);
  return box;
}

// Where each value of the boxes lies in the weight, sorted.
std::vector<std::int64_t> places(const View& view, const std::vector<Box>& boxes) {
  std::vector<std::int64_t> all;
  for (const Box& box : boxes) {
    std::vector<std::int64_t> found{view.offset};
    for (std::size_t dim = 0; dim < box.size(); ++dim) {
      std::vector<std::int64_t> more;
      for (const std::int64_t place : found) {
        for (std::int64_t i = box[dim].first; i < box[dim].second; ++i) more.push_back(place + i * view.strides[dim]);
      }
      found = more;
    }
    all.insert(all.end(), found.begin(), found.end());
  }
  std::sort(all.begin(), all.end());
  return all;
}

class Tiles : public testing::Test {
 protected:
  std::int64_t below(std::int64_t end) { return std::uniform_int_distribution<std::int64_t>(0, end - 1)(random_); }
  Shape numbers(std::size_t count, std::int64_t end) {
    Shape values(count);
    for (std::int64_t& value : values) value = below(end);
    return values;
  }
  View any_view() {
    const auto rank = static_cast<std::size_t>(below(4));
    return {numbers(rank, 6), numbers(rank, 30), below(9)};
  }

 private:
  std::mt19937 random_{1};  // NOLINT(cert-msc51-cpp): a failure must repeat.
};

TEST_F(Tiles, CoverEveryValueOnceAndKeepEachOperandWithinTheLimit) {
  for (int trial = 0; trial < 2000; ++trial) {
    const View view = any_view();
    const std::vector<Shape> strides{view.strides, numbers(view.sizes.size(), 30)};
    const std::int64_t limit = 1 + below(60);
    const std::vector<Box> boxes = tiles(view.sizes, strides, limit);
    const View numbered{view.sizes, {100, 10, 1}};
    ASSERT_EQ(places(numbered, boxes), places(numbered, {whole(view.sizes)}));
    for (const Box& box : boxes) {
      for (const Shape& operand : strides) {
        const std::vector<std::int64_t> found = places({view.sizes, operand}, {box});
        ASSERT_LT(found.back() - found.front(), limit);
      }
    }
  }
}

TEST_F(Tiles, AreWholeRowsAndAsFewAsPossible) {
  const std::vector<Shape> transposed{{1, 64}};
  const std::vector<Box> expected{{{0, 64}, {0, 40}}, {{0, 64}, {40, 80}}, {{0, 64}, {80, 100}}};
  EXPECT_EQ(tiles({64, 100}, transposed, 2600), expected);
}

TEST_F(Tiles, BoxesWithinARangeShowJustItsValues) {
  for (int trial = 0; trial < 5000; ++trial) {
    const View view = any_view();
    const std::int64_t first = below(100);
    const std::int64_t end = first + below(100);
    std::vector<std::int64_t> expected = places(view, {whole(view.sizes)});
    const bool repeats = std::adjacent_find(expected.begin(), expected.end()) != expected.end();
    ASSERT_TRUE(!repeats || may_repeat_values(view));
    std::erase_if(expected, [&](std::int64_t place) { return place < first || place >= end; });
    ASSERT_EQ(places(view, boxes_within(view, first, end)), expected);
  }
}

TEST_F(Tiles, SlicesAndTransposesRepeatNothing) {
  EXPECT_FALSE(may_repeat_values({{4, 7, 1}, {2, 10, 0}, 3}));
  EXPECT_EQ(boxes_within({{10, 7}, {1, 10}}, 20, 50), (std::vector<Box>{{{0, 10}, {2, 5}}}));
}

TEST_F(Tiles, RowsAreChosenOnceAndOnlyIfTheirCopyIsSmall) {
  const std::vector<std::int64_t> numbers{7, -1, 2, 9, 7};
  const ChosenRows chosen = choose_rows({10, 2, 3}, numbers, true, 18, 0).value_or(ChosenRows());
  EXPECT_EQ(chosen.rows, (std::vector<std::int64_t>{2, 7, 9}));
  EXPECT_EQ(chosen.places, (std::vector<std::int64_t>{1, 2, 0, 2, 1}));
  EXPECT_TRUE(choose_rows({10, 2, 3}, numbers, true, 1, 18));
  EXPECT_FALSE(choose_rows({10, 2, 3}, numbers, true, 17, 17));
  EXPECT_FALSE(choose_rows({10, 2, 3}, numbers, false, 99, 0));
  EXPECT_FALSE(choose_rows({9, 2, 3}, numbers, true, 99, 0));
  EXPECT_FALSE(choose_rows({10, 2, 3}, {}, true, 99, 0));
}

TEST_F(Tiles, NeedsAreListedWithTheirSizes) {
  const std::vector<Need> needs{{"a", 2000}, {"b\n", 3'000'000}, {"c", 5000}};
  EXPECT_EQ(describe_needs("aten::sort", needs),
            "aten::sort needs 2.00 KB of 'a', 3.00 MB of 'b\\x0a' and 5.00 KB of 'c' in memory at once.");
}

}  // namespace
}  // namespace headrace::internal

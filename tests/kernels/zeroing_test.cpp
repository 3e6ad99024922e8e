#include "kernels/zeroing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

namespace headrace {
namespace {

TEST(Zeroing, ClearsItsValuesAndNoNeighbour) {
  // The last count takes more than 8 MiB, so the threads share it, and unevenly.
  for (const std::size_t count : {0, 1, 70'001, 2'100'001}) {
    std::vector<float> memory(count + 2, 7);
    zero_new_memory(std::span(memory).subspan(1, count), 3);
    EXPECT_EQ(std::ranges::count(memory, 0.0F), static_cast<std::ptrdiff_t>(count));
    EXPECT_EQ(memory.front(), 7);
    EXPECT_EQ(memory.back(), 7);
  }
}

}  // namespace
}  // namespace headrace

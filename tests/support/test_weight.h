// Weights with known values, behind a source that logs, delays or fails its reads.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <functional>
#include <memory>

#include "headrace/error.h"
#include "headrace/weight_store.h"
#include "support/reference.h"

namespace headrace::testing {

class TestSource final : public WeightSource {
 public:
  TestSource(const std::vector<std::byte>& bytes, std::size_t lead) : bytes_(lead) {
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
  }

  void read_at_least(std::uint64_t offset, std::span<std::byte> buffer, std::size_t needed_bytes,
                     Transfer transfer) const override {
    if (transfer == Transfer::kDirect) {
      EXPECT_EQ((offset | buffer.size() | reinterpret_cast<std::uintptr_t>(buffer.data())) % kDirectAlignment, 0);
    }
    ++(transfer == Transfer::kDirect ? direct_reads : buffered_reads);
    if (before_read) before_read();
    if (broken) throw CheckpointError("The test source is broken.");
    ASSERT_LE(offset + needed_bytes, bytes_.size());
    // As a file would, it fills the padding too.
    std::memcpy(buffer.data(), bytes_.data() + offset, std::min(buffer.size(), bytes_.size() - offset));
  }
  bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) const override { return cached; }
  int reads() const { return direct_reads + buffered_reads; }

  std::function<void()> before_read;  // Set it before the first read.
  std::atomic<bool> cached = false;
  std::atomic<bool> broken = false;
  mutable std::atomic<int> direct_reads = 0;
  mutable std::atomic<int> buffered_reads = 0;

 private:
  std::vector<std::byte> bytes_;
};

struct TestWeight {
  // `lead` is the number of bytes before the weight in its source.
  TestWeight(WeightStore& store, const WeightLayout& layout, std::size_t lead = 1000)
      : columns(row_length(layout.shape)),
        rows(element_count(layout.shape) / columns),
        stored(layout.format, rows, columns, static_cast<std::uint32_t>(std::hash<std::string>()(layout.name))),
        source(std::make_shared<TestSource>(stored.bytes, lead)),
        weight(store.add(layout, {{source, lead, stored.bytes.size()}})) {}

  View as_linear() const { return {{columns, rows}, {1, columns}}; }

  ::testing::AssertionResult multiplies(const View& view, std::int64_t x_rows = 1,
                                        const Execution& execution = {}) const {
    const std::vector<float> x = random_floats(x_rows * view.sizes[0], 5);
    std::vector<float> y(x_rows * view.sizes[1], std::nanf(""));
    weight.multiply({x.data(), DType::kF32, x_rows, view.sizes[0]}, view, {},
                    {y.data(), DType::kF32, x_rows, view.sizes[1]}, execution);
    const double difference = largest_difference(
        y, reference_product(x, stored.values, view.sizes[0], view.sizes[1], view.strides, view.offset));
    if (difference < 1e-3) return ::testing::AssertionSuccess();
    return ::testing::AssertionFailure() << weight.layout().name << " is off by " << difference;
  }
  ::testing::AssertionResult multiplies() const { return multiplies(as_linear()); }

  bool holds(std::span<const std::byte> floats, std::int64_t first = 0) const {
    const auto* const values = reinterpret_cast<const float*>(floats.data());
    const double* const expected = stored.values.data() + first;
    for (std::size_t i = 0, count = floats.size() / sizeof(float); i < count; ++i) {
      if (values[i] != static_cast<float>(expected[i])) return false;
    }
    return true;
  }

  std::int64_t columns;
  std::int64_t rows;
  RandomRows stored;
  std::shared_ptr<TestSource> source;
  Weight weight;
};

inline std::vector<TestWeight> equal_blocks(WeightStore& store, int count, const Shape& shape,
                                            WeightUse use = WeightUse::kProduct) {
  std::vector<TestWeight> blocks;
  blocks.reserve(count);
  for (int i = 0; i < count; ++i) blocks.emplace_back(store, WeightLayout{"block" + std::to_string(i), shape, {}, use});
  return blocks;
}

}  // namespace headrace::testing

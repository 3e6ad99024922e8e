// Weights in block types and in other orders of rows, in a store.
#include "headrace/internal/records.h"
#include "kernels/block_reference.h"
#include "kernels/block_tables.h"
#include "kernels/rounded_matrix.h"
#include "support/errors.h"
#include "support/test_weight.h"

namespace headrace::testing {
namespace {

constexpr std::int64_t kHeadRows = 12;
constexpr std::int64_t kColumns = 256;

struct Stored {
  StorageFormat format;
  std::vector<std::vector<std::byte>> planes;
  std::vector<double> values;

  std::int64_t rows() const { return static_cast<std::int64_t>(values.size()) / kColumns; }
  void append_row(const Stored& from, std::int64_t row) {
    values.insert(values.end(), from.values.begin() + row * kColumns, from.values.begin() + (row + 1) * kColumns);
  }
};

Stored blocks(BlockType type, std::int64_t rows) {
  const RandomBlocks random(layout_of(type), rows, kColumns);
  return {random.format(), {random.bytes}, random.values};
}

Stored dense(DType dtype, std::int64_t rows) {
  const RandomRows random({dtype}, rows, kColumns, 1);
  return {{dtype}, {random.bytes}, random.values};
}

Stored paired(const Stored& stored) {
  Stored weight{paired_rows_format(stored.format, kHeadRows), stored.planes, {}};
  for (std::int64_t head = 0; head < stored.rows(); head += kHeadRows) {
    for (const int side : {0, 1}) {
      for (std::int64_t pair = 0; pair < kHeadRows / 2; ++pair) weight.append_row(stored, head + 2 * pair + side);
    }
  }
  return weight;
}

Stored alternating(const Stored& even, const Stored& odd) {
  Stored weight{alternating_rows_format(even.format, odd.format), {even.planes[0], odd.planes[0]}, {}};
  for (std::int64_t row = 0; row < even.rows(); ++row) {
    weight.append_row(even, row);
    weight.append_row(odd, row);
  }
  return weight;
}

// The first three take rounded activations.
const std::vector<Stored>& examples() {
  static const std::vector<Stored> kExamples{blocks(BlockType::kQ6K, 480), paired(blocks(BlockType::kQ4K, 480)),
                                             alternating(blocks(BlockType::kMxfp4, 240), blocks(BlockType::kQ50, 240)),
                                             paired(dense(DType::kBF16, 480)),
                                             alternating(dense(DType::kF32, 240), blocks(BlockType::kQ80, 240))};
  return kExamples;
}

Weight add(WeightStore& store, const Stored& stored, bool is_cached = false) {
  StoredRows rows{stored.format, stored.rows(), {}};
  for (const std::vector<std::byte>& plane : stored.planes) {
    const auto source = std::make_shared<TestSource>(plane, 1001);
    source->cached = is_cached;
    rows.planes.push_back({source, 1001, plane.size()});
  }
  return add_record(store, {"w", {stored.rows(), kColumns}, stored.format}, {rows});
}

// Whether the product is that of the rounded activations if `rounds`, and of the exact ones if not.
::testing::AssertionResult multiplies(const Weight& weight, const Stored& stored, const View& view, std::int64_t x_rows,
                                      const Execution& execution, bool rounds) {
  const std::vector<float> x = random_floats(x_rows * view.sizes[0], 3);
  std::vector<float> y(x_rows * view.sizes[1]);
  weight.multiply({x.data(), DType::kF32, x_rows, view.sizes[0]}, view, {},
                  {y.data(), DType::kF32, x_rows, view.sizes[1]}, execution);
  rounds = rounds && takes_rounded(codec_of(block_format(BlockType::kQ40)));
  const double difference =
      relative_difference(y, reference_product(rounds ? rounded_to_8_bits(x) : x, stored.values, view.sizes[0],
                                               view.sizes[1], view.strides, view.offset));
  if (difference < 1e-5) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << encoding_of(stored.format).name << " is off by " << difference;
}

View linear_rows(std::int64_t first, std::int64_t rows) { return {{kColumns, rows}, {1, kColumns}, first * kColumns}; }

const Execution kMayRound{.threads = 2, .may_round = true};

TEST(BlockFormats, MultiplyAnyRowsWhetherResidentStreamedOrInThePageCache) {
  for (const std::uint64_t budget : {64 << 10, 8 << 20}) {
    for (const bool is_cached : {false, true}) {
      for (std::size_t i = 0; i < examples().size(); ++i) {
        WeightStore store({budget});
        const Stored& stored = examples()[i];
        const Weight weight = add(store, stored, is_cached);
        EXPECT_TRUE(multiplies(weight, stored, linear_rows(0, 480), 1, kMayRound, i < 3));
        EXPECT_TRUE(multiplies(weight, stored, linear_rows(17, 422), 3, kMayRound, i < 3));
        EXPECT_TRUE(multiplies(weight, stored, linear_rows(27, 5), 1, kMayRound, i < 3));
        EXPECT_TRUE(multiplies(weight, stored, linear_rows(17, 422), 1, {2}, false));
        EXPECT_LE(store.stats().peak_bytes, budget);
      }
    }
  }
}

TEST(BlockFormats, AreExactInAnExactStoreInABackwardPassAndOnSomeColumns) {
  for (const Stored& stored : examples()) {
    WeightStore exact({.budget_bytes = 1 << 20, .exact = true});
    EXPECT_TRUE(multiplies(add(exact, stored), stored, linear_rows(0, 480), 1, kMayRound, false));
    WeightStore store({1 << 20});
    const Weight weight = add(store, stored);
    EXPECT_TRUE(multiplies(weight, stored, {{448, kColumns}, {kColumns, 1}, 7 * kColumns}, 2, kMayRound, false));
    EXPECT_TRUE(multiplies(weight, stored, {{128, 101}, {1, kColumns}, 7 * kColumns + 32}, 2, kMayRound, false));
  }
}

TEST(BlockFormats, KeepLongRoundedPromptsFromTheGemm) {
  struct UnwantedGemm final : Gemm {
    void multiply_add(const ConstMatrix&, const ConstMatrix&, Orientation, const Matrix&) override { ++calls; }
    int calls = 0;
  } gemm;
  WeightStore store({16 << 20});
  const Weight weight = add(store, blocks(BlockType::kQ40, 512));
  const std::vector<float> x = random_floats(256 * kColumns, 1);
  std::vector<float> y(256 * 512);
  for (const bool may_round : {true, false}) {
    weight.multiply({x.data(), DType::kF32, 256, kColumns}, linear_rows(0, 512), {}, {y.data(), DType::kF32, 256, 512},
                    {.gemm = &gemm, .may_round = may_round});
    EXPECT_EQ(gemm.calls == 0, may_round && takes_rounded(codec_of(weight.layout().format)));
  }
}

TEST(BlockFormats, ReadAndLookUpRowsInTheModelsOrder) {
  for (const Stored& stored : examples()) {
    WeightStore store({64 << 10});
    const Weight weight = add(store, stored);
    std::vector<float> values(100'001);
    weight.read(1803, 100'001, values.data(), DType::kF32, {2});
    EXPECT_TRUE(std::equal(values.begin(), values.end(), stored.values.begin() + 1803));
    const std::vector<std::int64_t> indices{479, 7, 100};
    std::vector<double> rows(indices.size() * kColumns);
    weight.gather(indices, rows.data(), DType::kF64, {});
    Stored expected;
    for (const std::int64_t index : indices) expected.append_row(stored, index);
    EXPECT_EQ(rows, expected.values);
  }
}

TEST(BlockFormats, AreFoundAgainByTheirNames) {
  std::vector<StorageFormat> formats{{DType::kBF16}, {DType::kF8E4M3, true}};
  for (const BlockLayout& layout : kBlockLayouts) formats.push_back(block_format(layout.type));
  for (const Stored& stored : examples()) formats.push_back(stored.format);
  for (const StorageFormat format : formats) EXPECT_EQ(format_named(encoding_of(format).name), format);
  for (const char* const name : {"", "Q9_K", "Q4_K paired in heads of 6x", "Q4_K alternating with "}) {
    EXPECT_TRUE(throws<ArgumentError>([&] { format_named(name); }, {"No format is named"}));
  }
}

TEST(BlockFormats, RefuseOrdersThatMakeNoSense) {
  for (const std::int64_t head_rows : {-2, 0, 7}) {
    EXPECT_TRUE(throws<ArgumentError>([&] { paired_rows_format({DType::kF16}, head_rows); }, {"even number"}));
  }
  EXPECT_TRUE(throws<ArgumentError>([] { paired_rows_format({DType::kI32}, 4); }, {"int32", "cannot be reordered"}));
  EXPECT_TRUE(throws<ArgumentError>([] { alternating_rows_format({DType::kF16}, examples()[1].format); },
                                    {"cannot be reordered"}));
}

}  // namespace
}  // namespace headrace::testing

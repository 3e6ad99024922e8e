// A whole format, added in this one file: two bits a value in one plane, and a scale for each block of 3 rows by 8
// columns in another. Its codec only decodes, and everything else must follow from that.
#include <numeric>

#include "headrace/internal/codec.h"
#include "headrace/internal/records.h"
#include "support/errors.h"
#include "support/fake_device.h"
#include "support/scratch_folder.h"
#include "support/test_weight.h"

namespace headrace::testing {
namespace {

constexpr float kLevels[] = {-1.5F, -0.5F, 0.25F, 1};

class ToyCodec final : public Codec {
 public:
  ToyCodec()
      : Codec(Encoding{"toy",
                       {{.block_columns = 4, .block_bytes = 1},
                        {.block_rows = 3, .block_columns = 8, .block_bytes = 4, .alignment = 4}}}) {}

  void decode(const EncodedRows& tile, const Matrix& values) const override {
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      const std::byte* const codes = tile.grid_row(0, row);
      const auto* const scales = reinterpret_cast<const float*>(tile.grid_row(1, row));
      for (std::int64_t i = 0, column = tile.first_column; i < tile.columns; ++i, ++column) {
        const int code = std::to_integer<int>(codes[column / 4] >> (2 * (column % 4))) & 3;
        values.data[row * values.row_stride + i] = kLevels[code] * scales[column / 8];
      }
    }
  }
};

const ToyCodec kToy;

// Random codes and scales, and the values that they stand for. No dimension is a multiple of a block's.
struct ToyWeight {
  ToyWeight(WeightStore& store, std::int64_t row_count, std::int64_t column_count)
      : rows(row_count), columns(column_count), weight(add_to(store)) {}

  Weight add_to(WeightStore& store) {
    const std::int64_t code_bytes = (columns + 3) / 4;
    const std::int64_t scales_a_row = (columns + 7) / 8;
    const std::vector<float> scales = random_floats((rows + 2) / 3 * scales_a_row, 1);
    std::vector<std::byte> codes(rows * code_bytes);
    std::mt19937 random(2);
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < columns; ++column) {
        const unsigned code = random() % 4;
        codes[row * code_bytes + column / 4] |= static_cast<std::byte>(code << (column % 4 * 2));
        values.push_back(kLevels[code] * scales[row / 3 * scales_a_row + column / 8]);
      }
    }
    const auto scale_bytes = std::as_bytes(std::span(scales));
    code_source = std::make_shared<TestSource>(codes, 1001);
    scale_source = std::make_shared<TestSource>(std::vector(scale_bytes.begin(), scale_bytes.end()), 77);
    return add_record(
        store, {"toy", {rows, columns}, kToy.format()},
        {{kToy.format(), rows, {{code_source, 1001, codes.size()}, {scale_source, 77, scale_bytes.size()}}}});
  }

  std::vector<float> multiply(const std::vector<float>& x, const View& view, const Execution& execution = {}) const {
    const auto x_rows = static_cast<std::int64_t>(x.size()) / view.sizes[0];
    std::vector<float> y(x_rows * view.sizes[1]);
    weight.multiply({x.data(), DType::kF32, x_rows, view.sizes[0]}, view, {},
                    {y.data(), DType::kF32, x_rows, view.sizes[1]}, execution);
    return y;
  }
  double error_of(const View& view, std::int64_t x_rows, const Execution& execution = {}) const {
    const std::vector<float> x = random_floats(x_rows * view.sizes[0], 3);
    return largest_difference(multiply(x, view, execution),
                              reference_product(x, values, view.sizes[0], view.sizes[1], view.strides, view.offset));
  }
  View as_linear() const { return {{columns, rows}, {1, columns}}; }
  View as_stored() const { return {{rows, columns}, {columns, 1}}; }

  std::int64_t rows;
  std::int64_t columns;
  std::vector<double> values;
  std::shared_ptr<TestSource> code_source;
  std::shared_ptr<TestSource> scale_source;
  Weight weight;
};

std::vector<double> all_values(const Weight& weight) {
  std::vector<float> values(element_count(weight.layout().shape));
  weight.read(0, static_cast<std::int64_t>(values.size()), values.data(), DType::kF32, {2});
  return {values.begin(), values.end()};
}

TEST(ToyFormat, MultipliesWhetherItIsResidentStreamedOrInThePageCache) {
  for (const std::uint64_t budget : {64 << 10, 8 << 20}) {
    for (const bool is_cached : {false, true}) {
      WeightStore store({budget});
      const ToyWeight toy(store, 401, 1101);
      toy.code_source->cached = toy.scale_source->cached = is_cached;
      EXPECT_LT(toy.error_of(toy.as_linear(), 1, {2}), 1e-3);
      EXPECT_LT(toy.error_of({{1000, 100}, {1, 1101}, 7 * 1101 + 13}, 3, {2}), 1e-3);
      EXPECT_LE(store.stats().peak_bytes, budget);
    }
  }
}

TEST(ToyFormat, ReadsEachPlaneInPlaceWhenBothAreLarge) {
  WeightStore store({16 << 20, IoMode::kDirect});
  const ToyWeight toy(store, 700, 1101);
  EXPECT_EQ(all_values(toy.weight), toy.values);
  EXPECT_EQ(store.stats().bytes_read, stored_bytes(kToy.format(), {700, 1101}));
  EXPECT_EQ(toy.code_source->direct_reads + toy.scale_source->direct_reads, 2);
}

TEST(ToyFormat, GivesTheGradientOfItsInput) {
  WeightStore store({64 << 10});
  const ToyWeight toy(store, 301, 203);
  // The product is linear, so input i's derivative of y . dy is the product of the i-th unit vector, times dy.
  const std::vector<float> dy = random_floats(toy.rows, 4);
  const std::vector<float> dx = toy.multiply(dy, toy.as_stored(), {2});
  for (const std::int64_t input : {0, 9, 202}) {
    std::vector<float> unit(toy.columns);
    unit[input] = 1;
    const std::vector<float> y = toy.multiply(unit, toy.as_linear());
    EXPECT_NEAR(dx[input], std::inner_product(y.begin(), y.end(), dy.begin(), 0.0), 1e-3);
  }
  EXPECT_LT(toy.error_of(toy.as_stored(), 5), 1e-3);
}

TEST(ToyFormat, HandsLongPromptsToTheGemm) {
  struct CountingGemm final : Gemm {
    void multiply_add(const ConstMatrix& x, const ConstMatrix& weight, Orientation orientation,
                      const Matrix& y) override {
      ++calls;
      headrace::multiply_add(x, {weight.data, DType::kF32, weight.rows, weight.columns, weight.row_stride}, orientation,
                             y, 1);
    }
    int calls = 0;
  } gemm;
  WeightStore store({8 << 20});
  const ToyWeight toy(store, 401, 331);
  EXPECT_LT(toy.error_of(toy.as_linear(), 256, {1, &gemm}), 1e-3);
  EXPECT_GT(gemm.calls, 0);
}

TEST(ToyFormat, LooksUpRowsAndLeasesValues) {
  WeightStore store({64 << 10, IoMode::kDirect});
  const ToyWeight toy(store, 1000, 203);
  const std::vector<std::int64_t> indices{999, 4, 500, 4};
  std::vector<float> rows(indices.size() * 203);
  toy.weight.gather(indices, rows.data(), DType::kF32, {});
  for (std::size_t i = 0; i < rows.size(); ++i) ASSERT_EQ(rows[i], toy.values[indices[i / 203] * 203 + i % 203]);
  EXPECT_LT(store.stats().bytes_read, 1000);

  const LeaseRequest request{&toy.weight, DType::kF64, 1005, 3001};
  const Lease lease = store.lease({&request, 1}, {}).front();
  EXPECT_TRUE(std::equal(&toy.values[1005], &toy.values[1005 + 3001], reinterpret_cast<double*>(lease.bytes().data())));
}

TEST(ToyFormat, SavesAsAnOrdinaryCheckpoint) {
  const ScratchFolder folder;
  WeightStore store({64 << 10});
  const ToyWeight toy(store, 401, 203);
  const OutgoingTensor tensor{"w", {DType::kF32}, {401, 203}, [&] { return writer_of(toy.weight, {DType::kF32}); }};
  save_checkpoint(folder.path(), {&tensor, 1});
  EXPECT_EQ(all_values(store.add(Checkpoint::open(folder.path()).tensors().front())), toy.values);
}

TEST(ToyFormat, AnEditedRowLeavesTheOthersEncoded) {
  WeightStore store({256 << 10});
  ToyWeight toy(store, 2000, 203);
  const auto zero = [](std::int64_t, std::span<std::byte> values) { std::ranges::fill(values, std::byte{0}); };
  toy.weight = store.add_edited({"toy", {2000, 203}}, toy.weight, 900 * 203, 901 * 203, zero, {});
  std::fill_n(&toy.values[900 * 203], 203, 0);
  EXPECT_EQ(all_values(toy.weight), toy.values);
  EXPECT_LT(toy.error_of(toy.as_linear(), 2), 1e-3);
  EXPECT_LT(store.stats().bytes_written, 2000 * 203 * sizeof(float) / 10);
}

TEST(ToyFormat, IsDecodedByTheHostForADevice) {
  WeightStore store({64 << 10});
  const ToyWeight toy(store, 100, 203);
  const auto device = std::make_shared<FakeDevice>(1);
  DeviceStore on_device(device, 128 << 10);
  const LeaseRequest request{&toy.weight, DType::kF32};
  on_device.with_leases({&request, 1}, {}, [&](const std::vector<std::uint64_t>& offsets) {
    device->synchronize();
    EXPECT_TRUE(
        std::equal(toy.values.begin(), toy.values.end(), reinterpret_cast<float*>(&device->memory[offsets[0]])));
  });
}

TEST(ToyFormat, RefusesPlanesOfTheWrongSizeAndBeingWritten) {
  WeightStore store({64 << 10});
  const ToyWeight toy(store, 4, 8);
  const StoredRows short_of_scales{kToy.format(), 4, {{toy.code_source, 0, 8}, {toy.scale_source, 0, 4}}};
  EXPECT_TRUE(
      throws<ArgumentError>([&] { add_record(store, toy.weight.layout(), {short_of_scales}); }, {"'toy'", "extents"}));
  EXPECT_TRUE(throws<ArgumentError>([&] { store.add_converted(toy.weight.layout(), toy.weight, {}); }, {"as toy"}));
}

}  // namespace
}  // namespace headrace::testing

// What a store's operations compute, and what they refuse.
#include "headrace/internal/blas.h"
#include "headrace/internal/records.h"
#include "kernels/grouped_reference.h"
#include "support/errors.h"
#include "support/scratch_folder.h"
#include "support/test_weight.h"

namespace headrace::testing {
namespace {

constexpr std::uint64_t kKiB = 1024;

struct PlainGemm final : Gemm {
  void multiply_add(const ConstMatrix& x, const ConstMatrix& weight, Orientation orientation,
                    const Matrix& y) override {
    if (++calls == failing_call) throw std::bad_alloc();
    headrace::multiply_add(x, {weight.data, DType::kF32, weight.rows, weight.columns, weight.row_stride}, orientation,
                           y, 1);
  }
  int calls = 0;
  int failing_call = 0;  // Counted from 1.
};

TEST(Store, MultipliesViewsOfWeightsLargerThanTheBudget) {
  for (const StorageFormat format : {StorageFormat{DType::kF32}, {DType::kBF16}, {DType::kF8E4M3, true}}) {
    for (const bool cached : {false, true}) {
      WeightStore store({64 * kKiB});
      const TestWeight w(store, {"w", {701, 131}, format}, 1001);
      w.source->cached = cached;
      for (const View& view : {w.as_linear(), View{{701, 131}, {131, 1}}, View{{50, 300}, {1, 131}, 131 * 7 + 20},
                               View{{300, 50}, {131, 1}, 131 * 401 + 81}, View{{131, 1}, {1, 9}, 131 * 700}}) {
        EXPECT_TRUE(w.multiplies(view, 1, {2}));
        EXPECT_TRUE(w.multiplies(view, 5, {2}));
      }
    }
  }
}

TEST(Store, ReadsLargePanelsInPlaceFromAnyOffset) {
  for (const std::size_t lead : {0, 4094, 4097}) {
    WeightStore store({4096 * kKiB, IoMode::kDirect});
    const TestWeight w(store, {"w", {300, 512}}, lead);
    EXPECT_TRUE(w.multiplies());
    const LeaseRequest request{&w.weight, DType::kF32, 3, 100};
    EXPECT_TRUE(w.holds(store.lease({&request, 1}, {}).front().bytes(), 3));
    EXPECT_EQ(w.source->buffered_reads, 0);
  }
}

TEST(Store, HandsManyRowsToTheGemm) {
  WeightStore store({128 << 20});
  const TestWeight w(store, {"w", {600, 512}, {DType::kBF16}});
  constexpr std::int64_t kRows = 2048;
  const std::vector<float> x = random_floats(kRows * 512, 1);
  std::vector<float> y(kRows * 600);
  PlainGemm gemm;
  w.weight.multiply({x.data(), DType::kF32, kRows, 512}, w.as_linear(), {}, {y.data(), DType::kF32, kRows, 600},
                    {2, &gemm});
  EXPECT_GT(gemm.calls, 0);
  const auto expected = reference_product({x.end() - 512, x.end()}, w.stored.values, 512, 600, {1, 512});
  EXPECT_LT(largest_difference({y.end() - 600, y.end()}, expected), 1e-3);
}

// It is faster in bfloat16 or in nothing, and sums in float32 as a real one does.
struct NarrowBlas final : internal::Blas {
  bool is_faster_in(DType dtype) override { return is_fast && dtype == DType::kBF16; }
  void multiply_add(const ConstMatrix&, const ConstMatrix&, Orientation, const Matrix&) override {
    ADD_FAILURE() << "The product went to a BLAS that is slower.";
  }
  void multiply(const internal::ConstBfloat16Matrix& x, const internal::ConstBfloat16Matrix& weight,
                Orientation orientation, const std::uint16_t* bias, const internal::Bfloat16Matrix& y) override {
    ++calls;
    std::vector<float> inputs(x.rows * x.columns);
    std::vector<float> sums(y.rows * y.columns);
    convert_rows({x.data, DType::kBF16, x.rows, x.columns, x.row_stride}, inputs.data(), {DType::kF32}, 1);
    if (bias != nullptr) convert_rows({bias, DType::kBF16, y.rows, y.columns, 0}, sums.data(), {DType::kF32}, 1);
    headrace::multiply_add({inputs.data(), x.rows, x.columns, x.columns},
                           {weight.data, DType::kBF16, weight.rows, weight.columns, weight.row_stride}, orientation,
                           {sums.data(), y.rows, y.columns, y.columns}, 1);
    for (std::int64_t row = 0; row < y.rows; ++row) {
      cast(&sums[row * y.columns], DType::kF32, y.data + row * y.row_stride, DType::kBF16, y.columns, 1);
    }
  }
  internal::TileKernel tile_kernel() override { return kernel; }
  internal::TileKernel kernel = nullptr;
  bool is_fast = true;
  int calls = 0;
};

// Relative to the size of `expected`. The product is in bfloat16.
double error_of_last_rows(const std::vector<std::uint16_t>& product, const std::vector<double>& expected) {
  const std::int64_t first = std::ssize(product) - std::ssize(expected);
  double error = 0;
  double size = 0;
  for (std::int64_t i = 0; i < std::ssize(expected); ++i) {
    error += std::pow(value_at(product.data(), DType::kBF16, first + i) - expected[i], 2);
    size += expected[i] * expected[i];
  }
  return std::sqrt(error / size);
}

TEST(Store, HandsManyRowsOfBfloat16ToABlasThatIsFasterInIt) {
  constexpr std::int64_t kRows = 400;
  for (const StorageFormat format : {StorageFormat{DType::kBF16}, {DType::kF32}, {DType::kF8E4M3, true}}) {
    WeightStore store({16 << 20});
    const TestWeight w(store, {"w", {1100, 512}, format});
    for (const View& view : {w.as_linear(), View{{1100, 512}, {512, 1}}, View{{500, 900}, {1, 512}, 512 * 7 + 4},
                             View{{200, 500}, {512, 1}, 512 * 3 + 10}}) {
      const auto [inputs, outputs] = std::pair(view.sizes[0], view.sizes[1]);
      const RandomRows x({DType::kBF16}, kRows, inputs, 1);
      const RandomRows bias({DType::kBF16}, 1, outputs, 2);
      auto expected = reference_product({x.values.end() - inputs, x.values.end()}, w.stored.values, inputs, outputs,
                                        view.strides, view.offset);
      for (std::int64_t i = 0; i < outputs; ++i) expected[i] += bias.values[i];
      for (const bool is_fast : {true, false}) {
        std::vector<std::uint16_t> y(kRows * outputs);
        NarrowBlas blas;
        blas.is_fast = is_fast;
        w.weight.multiply({x.bytes.data(), DType::kBF16, kRows, inputs}, view,
                          {bias.bytes.data(), DType::kBF16, 1, outputs}, {y.data(), DType::kBF16, kRows, outputs},
                          {2, &blas});
        EXPECT_EQ(blas.calls > 0, is_fast);
        EXPECT_LT(error_of_last_rows(y, expected), 0x1p-8);
      }
    }
  }
}

std::atomic<int> tiles_by_hand = 0;

// What a TileKernel is defined to do, for processors that have none.
void multiply_tile_by_hand(const internal::ConstBfloat16Matrix& weight, const std::uint32_t* x, float* sums) {
  ++tiles_by_hand;
  const auto wide = [](std::uint32_t bits) { return std::bit_cast<float>(bits << 16); };
  for (std::int64_t at = 0; at < weight.rows * 32; ++at) {
    const std::int64_t token = at % 32;
    sums[at] = 0;
    for (std::int64_t input = 0; input < weight.columns; ++input) {
      const std::uint32_t pair = x[((input / 32 * 2 + token / 16) * 16 + input % 32 / 2) * 16 + token % 16];
      sums[at] += wide(weight.data[at / 32 * weight.row_stride + input]) * wide(pair >> input % 2 * 16);
    }
  }
}

TEST(Store, MultipliesBfloat16InTilesWhereTheProcessorHasThem) {
  struct Case {
    std::uint64_t budget;
    DType stored;
    std::int64_t tokens, outputs, inputs;
  };
  // Runs of resident panels, panels that stream, rows that are converted, and more tokens than are taken at once.
  for (const auto& [budget, stored, tokens, outputs, inputs] :
       {Case{1 << 20, DType::kBF16, 9, 330, 160}, Case{1 << 16, DType::kBF16, 33, 270, 96},
        Case{1 << 20, DType::kF32, 48, 103, 64}, Case{1 << 24, DType::kBF16, 70, 3, 8192}}) {
    WeightStore store({budget});
    const TestWeight w(store, {"w", {outputs + 5, inputs + 8}, {stored}});
    store.load_resident();
    const View view{{inputs, outputs}, {1, inputs + 8}, 2 * (inputs + 8) + 3};
    const RandomRows x({DType::kBF16}, tokens, inputs, 1);
    const RandomRows bias({DType::kBF16}, 1, outputs, 2);
    auto expected = reference_product({x.values.begin(), x.values.end()}, w.stored.values, inputs, outputs,
                                      view.strides, view.offset);
    for (std::size_t i = 0; i < expected.size(); ++i) expected[i] += bias.values[i % outputs];
    for (const internal::TileKernel kernel : {&multiply_tile_by_hand, internal::processors_tile_kernel()}) {
      if (kernel == nullptr) continue;
      std::vector<std::uint16_t> y(tokens * outputs);
      NarrowBlas blas;
      blas.kernel = kernel;
      w.weight.multiply({x.bytes.data(), DType::kBF16, tokens, inputs}, view,
                        {bias.bytes.data(), DType::kBF16, 1, outputs}, {y.data(), DType::kBF16, tokens, outputs},
                        {2, &blas});
      EXPECT_EQ(tiles_by_hand.exchange(0) > 0, kernel == multiply_tile_by_hand);
      EXPECT_LT(error_of_last_rows(y, expected), 0x1p-8);
    }
  }
}

TEST(Store, ConvertsARowAtATimeForTheBlasWhileALeaseFillsTheBudget) {
  constexpr std::int64_t kRows = 1024;
  WeightStore store({2048 * kKiB});
  const TestWeight w(store, {"w", {64, 512}});
  const TestWeight large(store, {"large", {480, 1024}, {}, WeightUse::kWhole});
  const LeaseRequest request{&large.weight};
  const std::vector<Lease> leases = store.lease({&request, 1}, {});
  const RandomRows x({DType::kBF16}, kRows, 512, 1);
  std::vector<std::uint16_t> y(kRows * 64);
  NarrowBlas blas;
  w.weight.multiply({x.bytes.data(), DType::kBF16, kRows, 512}, w.as_linear(), {}, {y.data(), DType::kBF16, kRows, 64},
                    {2, &blas});
  EXPECT_EQ(blas.calls, 64);
  const auto expected = reference_product({x.values.end() - 512, x.values.end()}, w.stored.values, 512, 64, {1, 512});
  EXPECT_LT(error_of_last_rows(y, expected), 0x1p-8);
}

TEST(Store, AGemmThatFailsInMidProductLeavesNothingHeld) {
  constexpr std::int64_t kRows = 256;
  const std::vector<float> x = random_floats(kRows * 512, 1);
  std::vector<float> y(kRows * 1200);
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    WeightStore store({32 << 20});
    {
      const TestWeight w(store, {"w", {1200, 512}, {dtype}});
      PlainGemm gemm;
      gemm.failing_call = 2;
      EXPECT_THROW(w.weight.multiply({x.data(), DType::kF32, kRows, 512}, w.as_linear(), {},
                                     {y.data(), DType::kF32, kRows, 1200}, {2, &gemm}),
                   std::bad_alloc);
      EXPECT_TRUE(w.multiplies());
    }
    EXPECT_EQ(store.stats().held_bytes, 0);
  }
}

TEST(Store, TakesNarrowActivationsAndABias) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    WeightStore store({64 * kKiB});
    const TestWeight w(store, {"w", {200, 100}});
    const RandomRows x({dtype}, 3, 100, 1);
    const RandomRows bias({dtype}, 1, 200, 2);
    std::vector<std::uint16_t> y(3 * 200);
    w.weight.multiply({x.bytes.data(), dtype, 3, 100}, w.as_linear(), {bias.bytes.data(), dtype, 1, 200},
                      {y.data(), dtype, 3, 200}, {});
    const auto expected = reference_product({x.values.begin(), x.values.end()}, w.stored.values, 100, 200, {1, 100});
    for (std::size_t i = 0; i < y.size(); ++i) {
      const double sum = expected[i] + bias.values[i % 200];
      ASSERT_NEAR(value_at(y.data(), dtype, i), sum, 1e-5 + std::ldexp(std::abs(sum), -mantissa_bits(dtype)));
    }
  }
}

TEST(Store, RefusesViewsThatAreNotBlocks) {
  WeightStore store({64 * kKiB});
  const TestWeight w(store, {"w", {10, 64}});
  for (const View& view :
       {View{{64, 11}, {1, 64}}, View{{32, 10}, {2, 64}}, View{{64, 2}, {1, 64}, 1}, View{{640}, {1}}}) {
    EXPECT_FALSE(w.weight.can_multiply(view));
    EXPECT_TRUE(throws<ArgumentError>([&] { w.weight.multiply({}, view, {}, {}, {}); }, {"'w'"}));
  }
}

TEST(Store, GathersRowsWithoutReadingTheTable) {
  WeightStore store({256 * kKiB});
  const TestWeight table(store, {"table", {5000, 64}, {DType::kBF16}, WeightUse::kLookup});
  store.load_resident();
  const std::vector<std::int64_t> indices{4999, 0, 2500, 0, 1};
  std::vector<float> rows(5 * 64);
  table.weight.gather(indices, rows.data(), DType::kF32, {});
  for (std::size_t i = 0; i < indices.size(); ++i) {
    EXPECT_TRUE(table.holds(std::as_bytes(std::span(rows).subspan(i * 64, 64)), indices[i] * 64));
  }
  EXPECT_EQ(store.stats().bytes_read, 4 * 64 * 2);
  const std::int64_t beyond = 5000;
  EXPECT_TRUE(
      throws<RangeError>([&] { table.weight.gather({&beyond, 1}, rows.data(), DType::kF32, {}); }, {"'table'"}));
}

TEST(Store, GathersManyRowsOnSeveralThreadsFromMemoryThePageCacheOrTheDisk) {
  for (const int place : {0, 1, 2}) {
    WeightStore store({(place == 0 ? 65536 : 256) * kKiB});
    const TestWeight table(store, {"table", {3000, 1024}, {}, place == 0 ? WeightUse::kProduct : WeightUse::kLookup});
    table.source->cached = place == 1;
    store.load_resident();
    const std::uint64_t loaded = store.stats().bytes_read;
    std::vector<std::int64_t> indices(600);
    for (std::size_t i = 0; i < indices.size(); ++i) indices[i] = static_cast<std::int64_t>(i * 77 % 300 * 10);
    std::vector<float> rows(indices.size() * 1024);
    table.weight.gather(indices, rows.data(), DType::kF32, {4});
    for (std::size_t i = 0; i < indices.size(); ++i) {
      EXPECT_TRUE(table.holds(std::as_bytes(std::span(rows).subspan(i * 1024, 1024)), indices[i] * 1024));
    }
    EXPECT_EQ(store.stats().bytes_read - loaded, place == 0 ? 0 : 300 * 1024 * 4);
  }
}

TEST(Store, RowsOfAPanelThatFindsNoGapAreReadByThemselves) {
  WeightStore store({100 * kKiB});
  // GPTQ's rows come in bands of 128, so this is one panel of 66 KiB.
  const RandomPlanes stored({Packing::kGptq, 8, DType::kF16, 128}, 128, 512, Contents::kUsual);
  StoredRows record{stored.format, 128, {}};
  for (const auto& plane : stored.planes)
    record.planes.push_back({std::make_shared<TestSource>(plane, 0), 0, plane.size()});
  const Weight weight = add_record(store, {"w", {128, 512}, stored.format}, {record});
  const TestWeight other(store, {"other", {90, 128}});
  const auto lease = [&](std::int64_t count) {
    const LeaseRequest request{&other.weight, DType::kF32, 0, count, true};
    return store.lease({&request, 1}, {});
  };
  std::vector<Lease> below = lease(90 * 128);
  const std::vector<Lease> in_the_middle = lease(128);
  below.clear();
  std::vector<float> rows(2 * 512);
  weight.read(70 * 512, std::ssize(rows), rows.data(), DType::kF32, {});
  EXPECT_LT(largest_difference(rows, {&stored.values[70 * 512], &stored.values[72 * 512]}), 1e-6);
}

TEST(Store, LeasesCountUntilTheyEndAndDisplaceResidents) {
  WeightStore store({256 * kKiB});
  const TestWeight big(store, {"big", {400, 128}, {DType::kF16}});
  store.load_resident();
  const std::uint64_t resident_bytes = store.stats().held_bytes;
  const LeaseRequest request{&big.weight};
  {
    const std::vector<Lease> leases = store.lease({&request, 1}, {});
    EXPECT_TRUE(big.holds(leases.front().bytes()));
    EXPECT_GE(store.stats().held_bytes, 200 * kKiB);
    EXPECT_TRUE(throws<BudgetError>([&] { store.lease({&request, 1}, {}); }, {"'big'", "still alive"}));
    EXPECT_TRUE(big.multiplies());
  }
  EXPECT_LE(store.stats().held_bytes, resident_bytes);
}

TEST(Store, TheBudgetThatAnErrorNamesIsEnough) {
  const auto lease_both = [](std::uint64_t budget) {
    WeightStore store({budget});
    const TestWeight large(store, {"large", {1100, 1000}, {DType::kBF16}});
    const TestWeight small(store, {"small", {1000}});
    store.load_resident();
    const std::vector<LeaseRequest> requests{{&small.weight}, {&large.weight}};
    const std::vector<Lease> leases = store.lease(requests, {});
    return small.holds(leases[0].bytes()) && large.holds(leases[1].bytes());
  };
  try {
    lease_both(1024 * kKiB);
    FAIL() << "4.4 MB were leased from 1 MiB";
  } catch (const BudgetError& error) {
    const std::string message = error.what();
    EXPECT_NE(message.find("'large'"), std::string::npos);
    EXPECT_TRUE(lease_both(std::stoull(message.substr(message.rfind('(') + 1))));
  }
}

TEST(Store, SmallVectorsRestWidenedAndAreLentAsTheyLie) {
  WeightStore store({1 << 20});
  const TestWeight norm(store, {"norm", {300}, {DType::kBF16}, WeightUse::kWhole});
  store.load_resident();
  const StoreStats loaded = store.stats();
  EXPECT_EQ(loaded.bytes_read, 600);
  const LeaseRequest request{&norm.weight};
  EXPECT_TRUE(norm.holds(store.lease({&request, 1}, {}).front().bytes()));
  EXPECT_EQ(store.stats().peak_bytes, loaded.held_bytes);
  std::vector<std::byte> stored(600);
  norm.weight.read_as({DType::kBF16}, 0, stored, {});
  EXPECT_EQ(stored, norm.stored.bytes);
}

TEST(Store, AProductHasTheSameBitsWhetherItsPanelsComeOneByOneOrInOneRun) {
  for (const View& view : {View{{200, 300}, {1, 200}}, View{{300, 200}, {200, 1}}}) {
    std::vector<std::vector<float>> results;
    for (const std::uint64_t budget : {64 << 10, 256 << 10, 16 << 20}) {
      WeightStore store({budget});
      const TestWeight tested(store, {"w", {300, 200}, {DType::kBF16}});
      store.load_resident();
      const std::vector<float> x = random_floats(2 * view.sizes[0], 5);
      std::vector<float>& y = results.emplace_back(2 * view.sizes[1]);
      tested.weight.multiply({x.data(), DType::kF32, 2, view.sizes[0]}, view, {},
                             {y.data(), DType::kF32, 2, view.sizes[1]}, {2});
      EXPECT_EQ(y, results.front());
    }
  }
}

TEST(Store, AWritableLeaseDoesNotReachTheWeight) {
  WeightStore store({1024 * kKiB});
  const TestWeight w(store, {"w", {8, 8}});
  store.load_resident();
  const LeaseRequest request{&w.weight, DType::kF32, 0, -1, true};
  std::ranges::fill(store.lease({&request, 1}, {}).front().bytes(), std::byte{0});
  EXPECT_TRUE(w.multiplies());
}

TEST(Store, WeightsWithNoFileAreWrittenOnceAndOnlyIfTheyDoNotFit) {
  const ScratchFolder folder;
  for (const std::uint64_t budget : {128 * kKiB, 4096 * kKiB}) {
    WeightStore other({64 * kKiB});
    WeightStore store({budget, IoMode::kDirect, folder.path()});
    std::vector<TestWeight> blocks = equal_blocks(other, 8, {128, 128});
    for (TestWeight& block : blocks) block.weight = store.add_converted(block.weight.layout(), block.weight, {}).weight;
    for (int pass = 0; pass < 5; ++pass) {
      for (const TestWeight& block : blocks) ASSERT_TRUE(block.multiplies());
    }
    const StoreStats stats = store.stats();
    EXPECT_LE(stats.bytes_written, budget > 512 * kKiB ? 0 : 512 * kKiB);
    EXPECT_GE(stats.bytes_written + budget, 512 * kKiB);
    blocks.clear();
    EXPECT_EQ(store.stats().held_bytes, 0);
  }
}

TEST(Store, AFailedSpillLosesNothing) {
  const ScratchFolder folder;
  WeightStore other({64 * kKiB});
  WeightStore store({128 * kKiB, IoMode::kAuto, folder.write("file", "") / "folder"});
  TestWeight kept(other, {"kept", {64, 64}});
  kept.weight = store.add_converted(kept.weight.layout(), kept.weight, {}).weight;
  const TestWeight large(other, {"large", {512, 128}});
  EXPECT_TRUE(
      throws<CheckpointError>([&] { store.add_converted(large.weight.layout(), large.weight, {}); }, {"folder"}));
  EXPECT_TRUE(kept.multiplies());
}

TEST(Store, UsesMemoryThatIsLentToItInPlace) {
  WeightStore store({64 * kKiB});
  TestWeight w(store, {"w", {512, 128}});
  w.weight = store.add(w.weight.layout(), {memory_extent(w.stored.bytes, nullptr)});
  EXPECT_TRUE(w.multiplies());
  const LeaseRequest request{&w.weight};
  EXPECT_EQ(store.lease({&request, 1}, {}).front().bytes().data(), w.stored.bytes.data());
  EXPECT_EQ(store.stats().peak_bytes, 0);
}

TEST(Store, AFailedReadIsReportedAndCanBeRetried) {
  WeightStore store({128 * kKiB});
  const std::vector<TestWeight> blocks = equal_blocks(store, 4, {128, 128});
  blocks[1].source->broken = true;
  EXPECT_TRUE(throws<CheckpointError>([&] { store.load_resident(); }, {"broken"}));
  EXPECT_TRUE(blocks[0].multiplies());
  EXPECT_TRUE(throws<CheckpointError>([&] { blocks[1].multiplies(); }, {"broken"}));
  blocks[1].source->broken = false;
  EXPECT_TRUE(blocks[2].multiplies());
  EXPECT_TRUE(blocks[1].multiplies());
}

}  // namespace
}  // namespace headrace::testing

// How weights are cut and kept on a device, and the operations that front ends have beside DeviceStore's own.
#include <thread>

#include "headrace/internal/device_operations.h"
#include "support/device_rig.h"

namespace headrace::testing {
namespace {

// The rows of each part of a product, and how many of the parts had to be widened.
std::pair<std::vector<std::int64_t>, int> parts_of(Rig& rig, const TestWeight& weight, DType dtype = DType::kF32) {
  std::pair<std::vector<std::int64_t>, int> parts;
  internal::multiply_as_stored(rig.store, weight.weight, weight.as_linear(), dtype, {},
                               [&](const DevicePart& part, const std::optional<internal::Widening>& widening) {
                                 parts.first.push_back(part.rows);
                                 parts.second += widening ? 1 : 0;
                               });
  return parts;
}

std::optional<std::uint64_t> resident_offset(Rig& rig, const TestWeight& weight, DType dtype = DType::kF32) {
  std::optional<std::uint64_t> offset;
  const internal::WholeWeight whole{weight.weight, dtype};
  internal::with_residents(rig.store, {&whole, 1}, [&](auto offsets) { offset = offsets[0]; });
  return offset;
}

bool holds(Rig& rig, std::uint64_t offset, const TestWeight& weight) {
  rig.device->synchronize();
  const auto* const values = reinterpret_cast<const float*>(&rig.device->memory[offset]);
  return std::equal(weight.stored.values.begin(), weight.stored.values.end(), values,
                    [](double a, double b) { return std::abs(a - b) < 1e-6; });
}

TEST(DeviceOperations, TheNextLayersLikelyExpertIsFetchedBeforeItsRouterRuns) {
  constexpr int kExperts = 64;
  Rig rig(1, 1 << 20, 16 << 20);
  const auto add = [&](const std::string& name, const Shape& shape, WeightUse use) {
    rig.store.add(rig.weights.emplace_back(rig.host, WeightLayout{name, shape, {}, use}).weight);
  };
  for (const std::string layer : {"layers.0.", "layers.1."}) {
    add(layer + "gate.weight", {kExperts, 16}, WeightUse::kProduct);
    for (int expert = 0; expert < kExperts; ++expert) {
      add(layer + "experts." + std::to_string(expert) + ".up.weight", {64, 64}, WeightUse::kRouted);
    }
  }
  rig.store.load_resident({});
  rig.host.load_resident();
  // The bytes whose copies begin after the first layer.
  const auto copied_late = [&](int expert, bool runs_early) {
    std::vector<float> scores(kExperts);
    scores[expert] = 1;
    const TestWeight& router = rig.weights.front();
    const auto found = internal::multiply_as_stored(rig.store, router.weight, router.as_linear(), DType::kF32, {},
                                                    [](const auto&, const auto&) {});
    EXPECT_TRUE(found && found->next && found->next->layout().name == "layers.1.gate.weight");
    internal::guess_experts(rig.store, router.weight, scores, runs_early ? scores : std::vector<float>(), {});
    rig.multiply(rig.weights[1 + expert]);
    const std::uint64_t before = rig.store.stats().bytes_copied;
    internal::guess_experts(rig.store, rig.weights[kExperts + 1].weight, scores, {}, {});
    const std::uint64_t late = rig.store.stats().bytes_copied - before;
    rig.multiply(rig.weights[kExperts + 2 + expert]);
    return late;
  };
  std::uint64_t late[2] = {};
  for (int expert = 0; expert < kExperts; ++expert) {
    const std::uint64_t bytes = copied_late(expert, expert < kExperts / 2);
    if (expert >= 8) late[expert < kExperts / 2 ? 0 : 1] += bytes;
  }
  EXPECT_LT(4 * late[0], late[1]);
  EXPECT_EQ(rig.wrong_results(), 0);
}

TEST(DeviceOperations, StreamedPartsAreAlignedAndAboutEqual) {
  // A piece has room for 682 rows.
  Rig rig(1, 1 << 20, 8 << 20);
  rig.add(30, {}, WeightUse::kProduct, {1400, 16});
  std::size_t most_parts = 0;
  for (const TestWeight& weight : rig.weights) {
    const std::vector<std::int64_t> rows = parts_of(rig, weight).first;
    for (std::size_t i = 0; i + 1 < rows.size(); ++i) EXPECT_EQ(rows[i] % 64, 0);
    EXPECT_TRUE(rows.size() != 3 || rows == (std::vector<std::int64_t>{512, 448, 440}));
    most_parts = std::max(most_parts, rows.size());
  }
  EXPECT_EQ(most_parts, 3);
}

TEST(DeviceOperations, AWeightOfOnePieceIsLentWholeWhereverItRests) {
  Rig rig(1, 1 << 20, 8 << 20);
  rig.add(30, {}, WeightUse::kProduct, {1300, 16});
  rig.add(30, {}, WeightUse::kProduct, {1400, 16});
  rig.store.load_resident({});
  for (const TestWeight& weight : rig.weights) {
    const internal::WholeWeight whole{weight.weight, DType::kF32};
    const bool is_resident = resident_offset(rig, weight).has_value();
    const auto check = [&](auto offsets) { EXPECT_TRUE(holds(rig, offsets[0], weight)); };
    EXPECT_EQ(internal::with_whole_weights(rig.store, {&whole, 1}, {}, check), is_resident || weight.rows == 1300);
  }
  EXPECT_GT(rig.store.stats().prefetch_hits, 15);
}

TEST(DeviceOperations, ALeaseMayTakeNearlyAllOfTheBudget) {
  for (const DType stored : {DType::kF32, DType::kBF16}) {
    Rig rig(1, 8 << 20, 8 << 20);
    rig.add(1, {stored}, WeightUse::kProduct, {126500, 16});
    rig.lease(rig.weights[0], 0, 126500 * 16, true);
    EXPECT_EQ(rig.wrong_results(), 0);
  }
}

TEST(DeviceOperations, AHostThatIsStillEmptyReadsAheadOfTheCopies) {
  Rig rig(1, 1 << 20, 16 << 20);
  rig.add(120);
  rig.multiply(rig.weights[0]);
  const auto was_read = [](const TestWeight& weight) { return weight.source->reads() > 0; };
  // The device's ring holds four of these weights.
  for (int tries = 0; tries < 5000 && !was_read(rig.weights[20]); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  EXPECT_TRUE(was_read(rig.weights[20]));
  EXPECT_EQ(rig.wrong_results(), 0);
}

TEST(DeviceOperations, AResidentWeightOfSeveralPiecesIsOneBlock) {
  Rig rig(1, 1 << 20, 8 << 20);
  rig.add(3, {}, WeightUse::kProduct, {2000, 16});
  EXPECT_FALSE(resident_offset(rig, rig.weights[1]));
  rig.store.load_resident({});
  EXPECT_EQ(parts_of(rig, rig.weights[1]).first, std::vector<std::int64_t>{2000});
  EXPECT_TRUE(holds(rig, resident_offset(rig, rig.weights[1]).value(), rig.weights[1]));
  EXPECT_FALSE(resident_offset(rig, rig.weights[1], DType::kBF16));
}

TEST(DeviceOperations, AskingForResidentsDoesNotWaitForAnotherThread) {
  Rig rig(1, 1 << 20, 8 << 20);
  rig.add(1);
  rig.store.load_resident({});
  const TestWeight& weight = rig.weights[0];
  ASSERT_TRUE(resident_offset(rig, weight));
  rig.store.multiply(weight.weight, weight.as_linear(), DType::kF32, {}, [&](const DevicePart&) {
    std::thread([&] { EXPECT_FALSE(resident_offset(rig, weight)); }).join();
  });
}

TEST(DeviceOperations, ATableStaysOnlyIfEverythingDoes) {
  for (const int others : {2, 40}) {
    Rig rig(1, 1 << 20, 8 << 20);
    rig.add(1, {}, WeightUse::kLookup);
    rig.add(others);
    internal::settle(rig.store, rig.weights[0].weight, DType::kF32, {});
    const std::optional<std::uint64_t> offset = resident_offset(rig, rig.weights[0]);
    EXPECT_EQ(offset && holds(rig, *offset, rig.weights[0]), others == 2);
    EXPECT_EQ(rig.store.stats().bytes_copied, others == 2 ? 96 * 128 * 4 : 0);
  }
}

TEST(DeviceOperations, SpareRoomHoldsWidenedWeightsUntilAnotherModelNeedsIt) {
  Rig rig(2, 1 << 20, 8 << 20);
  rig.add(30, {DType::kF8E4M3, true});
  rig.store.load_resident({});
  const std::uint64_t copied = rig.store.stats().bytes_copied;
  const auto widened_count = [&] {
    return std::count_if(rig.weights.begin(), rig.weights.begin() + 30, [&](const TestWeight& weight) {
      const std::optional<std::uint64_t> offset = resident_offset(rig, weight);
      return offset && holds(rig, *offset, weight) && parts_of(rig, weight).second == 0;
    });
  };
  // They take 380 KB as they are stored, and each takes 36 KB more once it is widened.
  EXPECT_GE(widened_count(), 10);
  EXPECT_LT(widened_count(), 30);
  rig.passes(4);
  EXPECT_EQ(rig.store.stats().bytes_copied, copied);
  EXPECT_EQ(copied, 30 * 96 * 132);

  rig.host = WeightStore({8 << 20});
  rig.add(20);
  rig.passes(2);
  EXPECT_EQ(widened_count(), 0);
  EXPECT_EQ(rig.wrong_results(), 0);
}

TEST(DeviceOperations, ChosenExpertsAreCopiedAtOnceAndNoOthers) {
  Rig rig(3, 1 << 20, 8 << 20);
  constexpr std::int64_t kExpert = 32 * 128;
  rig.add(1, {}, WeightUse::kRouted, {256, 32, 128});
  const Weight& stack = rig.weights[0].weight;
  const std::vector<internal::ValueRange> chosen{{200 * kExpert, 201 * kExpert}, {7 * kExpert, 8 * kExpert}};
  internal::choose_experts(rig.store, stack, chosen, {});
  for (const auto& [first, end] : chosen) rig.lease(rig.weights[0], first, end - first);
  EXPECT_EQ(rig.store.stats().prefetch_misses, 0);
  EXPECT_EQ(rig.store.stats().bytes_copied, 2 * kExpert * 4);
  EXPECT_EQ(rig.wrong_results(), 0);
}

TEST(DeviceOperations, CopiesThatFinishLateLeaveTheHostRoom) {
  Rig rig(0, 64 << 20, 1 << 20);
  rig.add(40);
  rig.host.load_resident();
  rig.store.load_resident({});
  rig.passes(1);
  EXPECT_EQ(rig.wrong_results(), 0);
}

}  // namespace
}  // namespace headrace::testing

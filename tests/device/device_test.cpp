#include "support/device_rig.h"
#include "support/errors.h"

namespace headrace::testing {
namespace {

using Stream = Device::Stream;

TEST(Device, AnyOrderOfOperationsIsRightWithinBothBudgets) {
  for (unsigned seed = 0; seed < (std::getenv("HEADRACE_EXHAUSTIVE") != nullptr ? 200 : 12); ++seed) {
    const std::uint64_t budget = (80 + 170 * (seed % 4)) << 10;
    const std::uint64_t host_budget = (64 + 400 * (seed % 3)) << 10;
    Rig rig(seed, budget, host_budget);
    for (const StorageFormat format : {StorageFormat{}, {DType::kBF16}, {DType::kF8E4M3, true}}) rig.add(3, format);
    rig.add(2, {DType::kBF16}, WeightUse::kWhole, {300});
    if (seed % 2 == 0) rig.store.load_resident({});
    std::mt19937 random(seed);
    for (int step = 0; step < 80; ++step) {
      const std::size_t index = step % 40 < 25 ? step % rig.weights.size() : random() % rig.weights.size();
      TestWeight& weight = rig.weights[index];
      const std::int64_t size = weight.rows * weight.columns;
      const auto first = static_cast<std::int64_t>(random() % size);
      if (weight.columns == 1 || random() % 4 == 0) {
        rig.lease(weight, first, 1 + static_cast<std::int64_t>(random() % (size - first)), random() % 2 == 0);
      } else if (random() % 10 == 0) {  // As an edit does.
        weight.weight = rig.host.add_converted(weight.weight.layout(), weight.weight, {}).weight;
      } else {
        rig.multiply(weight, random() % 2 == 0);
      }
    }
    EXPECT_EQ(rig.wrong_results(), 0) << "seed " << seed;
    EXPECT_LE(rig.device->memory.size(), budget);
  }
}

TEST(Device, TheFakeCatchesASlotThatIsUsedOrReusedTooEarly) {
#ifdef __SANITIZE_THREAD__
  constexpr int kFaults = 3;  // The last is a true race with the readers, which would end the run.
#else
  constexpr int kFaults = 4;
#endif
  for (int fault = 0; fault < kFaults; ++fault) {
    Rig rig(fault == 1 ? 1 : 0, 200 << 10, 100 << 10);
    if (fault == 1 || fault == 2) rig.device->ignores_waits_on = fault == 1 ? Stream::kCompute : Stream::kCopy;
    rig.device->claims_all_is_done = fault == 3;
    rig.add(12);
    rig.passes(2);
    EXPECT_EQ(rig.wrong_results() > 0, fault > 0) << "fault " << fault;
  }
}

TEST(Device, CopiesAreFreeToRunDuringSeveralEarlierKernels) {
  Rig rig(1, 2400 << 10, 8 << 20);
  rig.add(80);
  rig.store.load_resident({});
  rig.host.load_resident();
  rig.passes(2);
  rig.device->kernels_beside_copies.clear();
  const DeviceStats before = rig.store.stats();
  const int synchronizations = rig.device->synchronizations;
  rig.passes(1);

  // Each weight is one piece and one kernel.
  const DeviceStats after = rig.store.stats();
  EXPECT_EQ(after.prefetch_misses, before.prefetch_misses);
  EXPECT_GT(after.prefetch_hits, before.prefetch_hits + 30);
  EXPECT_EQ(rig.device->synchronizations, synchronizations);
  const std::vector<std::size_t>& beside = rig.device->kernels_beside_copies;
  ASSERT_GT(beside.size(), 30);
  EXPECT_GE(*std::min_element(beside.begin(), beside.end()), 4);
  EXPECT_EQ(rig.wrong_results(), 0);
}

TEST(Device, NarrowBytesCrossOnceAPassAndResidentsOnce) {
  Rig rig(2, 1200 << 10, 4 << 20);
  rig.add(80, {DType::kBF16});
  rig.store.load_resident({});
  rig.host.load_resident();
  const std::uint64_t resident = rig.store.stats().bytes_copied;
  const std::uint64_t total = 80 * 96 * 128 * 2;
  EXPECT_GT(resident, 850 << 10);
  EXPECT_EQ(rig.host.stats().held_bytes, total - resident);  // What stays on the device is not kept on the host too.
  rig.passes(2);
  const std::uint64_t copied = rig.store.stats().bytes_copied;
  const std::uint64_t read = rig.host.stats().bytes_read;
  rig.passes(1);
  EXPECT_EQ(rig.store.stats().bytes_copied - copied, total - resident);
  EXPECT_EQ(rig.host.stats().bytes_read, read);
  EXPECT_EQ(rig.host.stats().bytes_written, 0);
  EXPECT_EQ(rig.wrong_results(), 0);
}

TEST(Device, ASmallModelTakesLittleOfALargeBudgetAndGrowsWhenItMust) {
  Rig rig(3, 1ULL << 40, 1 << 20);
  rig.add(2);
  rig.passes(1);
  EXPECT_LT(rig.device->memory.size(), 256 << 10);
  rig.add(1, {DType::kF8E4M3, true}, WeightUse::kProduct, {2000, 128});
  rig.lease(rig.weights.back(), 0, 2000 * 128);
  rig.passes(1);
  EXPECT_EQ(rig.wrong_results(), 0);
}

TEST(Device, WithoutPinningItGoesOnAndAsksOnce) {
  Rig rig(4, 100 << 10, 200 << 20);
  rig.device->can_pin = false;
  rig.add(6);
  rig.passes(2);
  EXPECT_EQ(rig.wrong_results(), 0);
  EXPECT_EQ(rig.device->pin_calls, 1);
}

TEST(Device, MemoryThatIsBorrowedPassesThroughPinnedMemoryWhichIsUnpinnedAtTheEnd) {
  std::shared_ptr<FakeDevice> device;
  {
    Rig rig(5, 100 << 10, 100 << 10);
    rig.add(4);
    for (TestWeight& each : rig.weights)
      each.weight = rig.host.add(each.weight.layout(), {memory_extent(each.stored.bytes, nullptr)});
    rig.passes(2);
    EXPECT_EQ(rig.wrong_results(), 0);
    device = rig.device;
  }
  EXPECT_TRUE(device->pinned.empty());
}

TEST(Device, AFailedReadOrLaunchOrBudgetLeavesItUsable) {
  Rig rig(6, 100 << 10, 100 << 10);
  rig.add(6);
  rig.add(1, {}, WeightUse::kProduct, {400, 128});
  rig.weights[3].source->broken = true;
  EXPECT_TRUE(throws<CheckpointError>([&] { rig.passes(1); }, {"broken"}));
  rig.device->synchronize();
  rig.results.pop_back();
  rig.weights[3].source->broken = false;
  const auto fail = [](const DevicePart&) { throw ArgumentError("The launch failed."); };
  const TestWeight& first = rig.weights[0];
  EXPECT_TRUE(throws<ArgumentError>([&] { rig.store.multiply(first.weight, first.as_linear(), DType::kF32, {}, fail); },
                                    {"launch"}));
  EXPECT_TRUE(throws<BudgetError>([&] { rig.lease(rig.weights[6], 0, 400 * 128); }, {"'w6'", "smallest budget"}));
  rig.results.pop_back();
  rig.passes(2);
  EXPECT_EQ(rig.wrong_results(), 0);
}

TEST(Device, TwoDevicesShareOneHostStore) {
  Rig first(0, 100 << 10, 64 << 10);
  Rig second(0, 100 << 10, 64 << 10);
  second.host = first.host;
  first.add(4);
  second.add(4, {DType::kBF16});
  first.device->can_pin = second.device->can_pin = false;
  for (int pass = 0; pass < 3; ++pass) {
    first.passes(1);
    second.passes(1);
  }
  EXPECT_EQ(first.wrong_results() + second.wrong_results(), 0);
}

}  // namespace
}  // namespace headrace::testing

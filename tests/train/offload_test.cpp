// Training state on the disk, and ranks that are threads.
#include <gtest/gtest.h>

#include "headrace/error.h"
#include "headrace/internal/disk_parameter.h"
#include "headrace/shard.h"
#include "support/errors.h"
#include "support/reference.h"
#include "support/scratch_folder.h"
#include "support/watched_file_system.h"
#include "train/thread_ranks.h"

namespace headrace::testing {
namespace {

constexpr std::int64_t kRows = 301;
constexpr std::int64_t kColumns = 67;
constexpr std::int64_t kSize = kRows * kColumns;
const AdamSettings kAdam{0.01, 0.8, 0.9, 1e-3, 0.1};

Weight weight_of(const std::vector<float>& values) {
  const auto kept = std::make_shared<std::vector<float>>(values);
  return WeightStore({1 << 20}).add({"", {static_cast<std::int64_t>(values.size())}},
                                    {memory_extent(std::as_bytes(std::span(*kept)), kept)});
}

std::vector<float> values_of(const Weight& weight) {
  std::vector<float> values(element_count(weight.layout().shape));
  weight.read(0, static_cast<std::int64_t>(values.size()), values.data(), DType::kF32, {});
  return values;
}

std::vector<float> values_of(const Slice& slice) {
  return values_of(WeightStore({1 << 20}).add({"", {slice.size}, {slice.dtype}}, {slice.extent()}));
}

// Small whole numbers, which every dtype holds and sums exactly.
std::vector<float> gradient(int seed) {
  std::vector<float> values = random_floats(kSize, seed);
  for (float& value : values) value = std::round(4 * value);
  return values;
}

SharedValues shared(const std::vector<float>& values, DType dtype = DType::kF32) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(values.size() * element_bytes(dtype));
  cast(values.data(), DType::kF32, bytes->data(), dtype, values.size(), 1);
  return {bytes->data(), bytes};
}

// Step n sums the gradients numbered 10n to 10n + parts - 1.
std::vector<float> expected_after(int steps, int parts) {
  std::vector<float> weights = random_floats(kSize, 0), first(kSize), second(kSize);
  for (int step = 1; step <= steps; ++step) {
    std::vector<float> sum(kSize);
    for (int part = 0; part < parts; ++part) {
      const std::vector<float> more = gradient(10 * step + part);
      for (std::int64_t i = 0; i < kSize; ++i) sum[i] += more[i];
    }
    adam_step({weights, sum, first, second}, kAdam, step, 1, 1);
  }
  return weights;
}

void take_step(SliceState& state) {
  const std::pair<SliceState*, AdamSettings> one{&state, kAdam};
  adam_steps({&one, 1}, 1, 2);
}

TEST(Offload, GivesTheBitsOfAStepInMemoryWhereverEachPartRests) {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (int places = 0; places < 4; ++places) {
      const ScratchFolder folder;
      const auto on_disk = [&](int bit) { return (places & bit) != 0 ? std::optional(folder.path()) : std::nullopt; };
      Offload offload({400'000, on_disk(1), on_disk(2)});
      SliceState state({dtype, kSize, true}, offload);
      state.set(weight_of(random_floats(kSize, 0)), 0, 2);
      for (int step = 1; step <= 3; ++step) {
        state.add_gradient({{shared(gradient(99), dtype)}}, 2);
        state.discard_gradient();
        state.add_gradient({{shared(gradient(10 * step), dtype), shared(gradient(10 * step + 1), dtype)}}, 2);
        state.add_gradient({{shared(gradient(10 * step + 2), dtype)}}, 2);
        const double squares = state.gradient_squares();
        EXPECT_EQ(squares, sum_of_squares(values_of(state.gradient()), 1));
        take_step(state);
      }
      std::vector<float> expected = expected_after(3, 3);
      EXPECT_EQ(values_of(state.master()), expected);
      cast(shared(expected, dtype).data, dtype, expected.data(), DType::kF32, kSize, 1);
      EXPECT_EQ(values_of(state.values()), expected);
      EXPECT_LE(offload.stats().peak_bytes, 400'000);
    }
  }
}

TEST(Offload, ReadsOneChunkWhileAnotherIsBeingWritten) {
  WatchedFileSystem files;
  std::atomic<bool> stepping = false;
  std::atomic<int> writes = 0;
  std::mutex mutex;
  std::condition_variable changed;
  int reads = 0;
  files.before_read = [&](std::uint64_t) {
    const std::lock_guard lock(mutex);
    ++reads;
    changed.notify_all();
  };
  // The first write ends only once every chunk has been read.
  files.before_change = [&](std::string_view) {
    if (!stepping || writes++ > 0) return;
    std::unique_lock lock(mutex);
    EXPECT_TRUE(changed.wait_for(lock, std::chrono::seconds(30), [&] { return reads == 2 * ((kSize + 2047) / 2048); }));
  };
  SliceState state({DType::kF32, kSize, true}, Offload({400'000, "", "", &files}));
  state.set(weight_of(random_floats(kSize, 0)), 0, 1);
  state.add_gradient({{shared(gradient(10))}}, 1);
  state.gradient_squares();
  stepping = true;
  take_step(state);
  EXPECT_EQ(values_of(state.master()), expected_after(1, 1));
}

TEST(Offload, RefusesToGoOnAfterAFailedWriteUntilItIsForgiven) {
  WatchedFileSystem files;
  std::atomic<int> writes_left = 1000;
  files.before_change = [&](std::string_view) {
    if (--writes_left < 0) throw CheckpointError("The disk is full.");
  };
  Offload offload({400'000, "", "", &files});
  SliceState state({DType::kF32, kSize, true}, offload);
  writes_left = 4;
  state.add_gradient({{shared(gradient(1))}}, 1);
  EXPECT_TRUE(throws<CheckpointError>([&] { offload.settle(); }, {"The disk is full", "load_checkpoint"}));
  writes_left = 1000;
  EXPECT_TRUE(throws<CheckpointError>([&] { take_step(state); }, {"incomplete"}));
  offload.clear_failure();
  state.steps = 0;
  state.set(weight_of(random_floats(kSize, 0)), 0, 1);
  state.add_gradient({{shared(gradient(10))}}, 1);
  take_step(state);
  EXPECT_EQ(values_of(state.master()), expected_after(1, 1));
}

TEST(DiskParameter, AccumulatesScalesAndStepsAsInMemory) {
  const WeightStore store({400'000});
  DiskParameter parameter(open_disk_beside(store), DType::kF32, kSize);
  const auto part = [&](DiskParameter::Part which) {
    std::vector<float> values(kSize);
    parameter.read(which, 0, std::as_writable_bytes(std::span(values)));
    return values;
  };
  parameter.set(DiskParameter::kValues, weight_of(random_floats(kSize, 0)));
  for (int step = 1; step <= 3; ++step) {
    // The first part goes in at four times its size, and the step doubles what has been halved.
    std::vector<float> first = gradient(10 * step);
    for (float& value : first) value *= 4;
    parameter.clear_gradient();
    EXPECT_EQ(parameter.gradient_norm(), 0);
    parameter.add_gradient(shared(first));
    parameter.scale_gradient(0.25);
    parameter.add_gradient(shared(gradient(10 * step + 1)));
    parameter.scale_gradient(0.5);
    const double norm = parameter.gradient_norm();
    parameter.step(kAdam, step, 2, step > 1);
    EXPECT_NEAR(norm, std::sqrt(sum_of_squares(part(DiskParameter::kGradient), 1)), 1e-3);
  }
  EXPECT_EQ(part(DiskParameter::kValues), expected_after(3, 2));
  EXPECT_LE(store.budget().stats().peak_bytes, 400'000);
}

TEST(DiskParameter, RefusesToGoOnAfterAFailedWrite) {
  WatchedFileSystem files;
  std::atomic<bool> is_full = false;
  files.before_change = [&](std::string_view) {
    if (is_full) throw CheckpointError("The disk is full.");
  };
  DiskParameter parameter(open_disk_beside(WeightStore({400'000, IoMode::kAuto, "", &files})), DType::kBF16, kSize);
  EXPECT_TRUE(throws<ArgumentError>([&] { parameter.step(kAdam, 1, 1, false); }, {"needs the values"}));
  parameter.claim(DiskParameter::kGradient);
  is_full = true;
  parameter.add_gradient(shared(gradient(1), DType::kBF16));
  EXPECT_TRUE(
      throws<CheckpointError>([&] { parameter.gradient_norm(); }, {"The disk is full", "load the model again"}));
}

TEST(Offload, FindsADiskTooSmallAtOnce) {
  Offload offload({400'000, "", ""});
  EXPECT_TRUE(
      throws<CheckpointError>([&] { offload.reserve({{{DType::kF32, 1LL << 48, true}}}); }, {"free", "another disk"}));
}

TEST(Shards, TrainAsOneProcessWouldOverEachTransport) {
  for (const char* shares : {"0", "1"}) {
    setenv("HEADRACE_SHARED_MEMORY", shares, 1);
    for (const char* json : {R"({"zero_optimization": {"stage": 3}})", R"({"zero_optimization": {"budget": "200KB"}})",
                             R"({"zero_optimization": {"stage": 1, "budget": "200KB"}})"}) {
      on_ranks(3, [&](const std::shared_ptr<Ranks>& ranks) {
        EXPECT_EQ(ranks->shares_memory(), shares[0] == '1');
        const TrainingConfig config = parse_training_config(json, 3);
        const ShardLayout layout{"w", {kRows, kColumns}, DType::kF32, config.stage};
        const auto shard = Shard::create(ranks, layout, open_offload(*ranks, config, {&layout, 1}));
        const Weight start = weight_of(random_floats(kSize, ranks->rank()));
        shard->scatter(&start, DType::kF32, 0, false, 1);
        Shard::publish(*ranks, {{shard.get()}});
        for (int step = 1; step <= 2; ++step) {
          EXPECT_EQ(values_of(shard->gathered()), expected_after(step - 1, 2));
          if (ranks->rank() > 0) shard->reduce(shared(gradient(10 * step + ranks->rank() - 1)), 1);
          ranks->meet("step");
          take_step(shard->state());
          Shard::publish(*ranks, {{shard.get()}});
        }
        EXPECT_EQ(values_of(shard->gathered()), expected_after(2, 2));
        ranks->wait(Waiting::kExit);
      });
    }
  }
  unsetenv("HEADRACE_SHARED_MEMORY");
}

TEST(Ranks, AGuessAtAUnitThatOneHasDeletedIsNoError) {
  setenv("HEADRACE_SHARED_MEMORY", "0", 1);
  on_ranks(2, [](const std::shared_ptr<Ranks>& ranks) {
    ranks->gather_bucket = 100;
    const auto kept = Shard::create(ranks, {"kept", {4}});
    auto other = Shard::create(ranks, {"other", {4}});
    for (const auto& shard : {kept, other}) shard->gathered();
    ranks->meet("after a pass");
    if (ranks->rank() == 1) other.reset();
    EXPECT_EQ(values_of(kept->gathered()), std::vector<float>(4));
    if (other) {
      EXPECT_TRUE(throws<HeadraceError>([&] { other->gathered(); }, {"another rank has deleted"}));
    }
    ranks->wait(Waiting::kExit);
  });
  unsetenv("HEADRACE_SHARED_MEMORY");
}

TEST(Ranks, AllHearOfOnesFailure) {
  on_ranks(2, [](const std::shared_ptr<Ranks>& ranks) {
    const auto fail_on_one = [&] {
      if (ranks->rank() == 1) throw CheckpointError("No room.");
    };
    EXPECT_TRUE(throws<CheckpointError>([&] { ranks->together(fail_on_one); }, {"No room."}));
    EXPECT_EQ(ranks->sum(ranks->rank() + 1), 3);
  });
}

}  // namespace
}  // namespace headrace::testing

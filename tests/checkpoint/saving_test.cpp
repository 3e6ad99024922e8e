#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <thread>

#include "headrace/checkpoint_reader.h"
#include "headrace/checkpoint_writer.h"
#include "headrace/error.h"
#include "support/errors.h"
#include "support/scratch_folder.h"
#include "support/watched_file_system.h"

namespace headrace::testing {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr std::int64_t kTensorBytes = 5000;

std::vector<OutgoingTensor> tensors_of(char letter, int count = 6) {
  const auto fill = [letter](std::uint64_t, std::span<std::byte> destination) {
    std::memset(destination.data(), letter, destination.size());
    return 0;
  };
  std::vector<OutgoingTensor> tensors;
  tensors.reserve(count);
  for (int i = 0; i < count; ++i)
    tensors.push_back({std::to_string(i), {DType::kU8}, {kTensorBytes}, [fill] { return fill; }});
  return tensors;
}

// Every byte of the weights, and config.json, is `letter`.
void save(const fs::path& folder, char letter, int shards, SaveOptions options = {}) {
  options.max_shard_bytes = 6 / shards * kTensorBytes;
  options.companions = {{"config.json", {letter}}};
  save_checkpoint(folder, tensors_of(letter), options);
}

// The distinct letters in what loads.
std::string letters_in(const fs::path& folder, const std::string& variant = "", bool with_config = true) {
  const Checkpoint checkpoint = Checkpoint::open(folder, {variant});
  EXPECT_EQ(checkpoint.total_bytes(), 6 * kTensorBytes);
  std::string all;
  for (const TensorInfo& tensor : checkpoint.tensors())
    all += tensor.file->read_all().substr(tensor.offset, tensor.bytes);
  auto pending = pending_companions(checkpoint);
  pending.try_emplace("config.json", folder / "config.json");
  if (with_config) all += local_file_system().open(pending["config.json"])->read_all();
  all.erase(std::unique(all.begin(), all.end()), all.end());
  return all;
}

Names names_in(const fs::path& folder) { return local_file_system().list(folder); }

struct Replacing {
  int old_shards;
  int new_shards;
  std::string_view stem;
  bool has_links = true;
};

// Fails request number `failing` of the second save. If `killed`, no later request reaches the disk either.
// Returns the action that failed, or nothing if the save had fewer requests.
std::string check_failure(const Replacing& change, int failing, bool killed) {
  const ScratchFolder folder;
  WatchedFileSystem files;
  files.has_links = change.has_links;
  const SaveOptions options{.stem = std::string(change.stem), .file_system = &files};
  save(folder.path(), 'o', change.old_shards, options);
  const Names before = names_in(folder.path());
  std::atomic<int> requests = 0;
  std::string failed;
  files.before_change = [&](std::string_view action) {
    const int request = requests++;
    if (request == failing) failed = action;
    if (request == failing || (killed && request > failing)) throw CheckpointError("No space left.");
  };
  const bool threw =
      throws<CheckpointError>([&] { save(folder.path(), 'n', change.new_shards, options); }, {"No space"});
  EXPECT_EQ(threw, !failed.empty());
  const std::string letters = letters_in(folder.path());
  EXPECT_TRUE(letters == "n" || (threw && letters == "o"))
      << letters << " after a failed " << failed << " at " << failing;
  if (letters == "o" && !killed && change.old_shards > 1 && change.new_shards > 1) {
    EXPECT_EQ(names_in(folder.path()), before);
  }

  files.before_change = [](std::string_view) {};
  save(folder.path(), 'z', 2, options);
  EXPECT_EQ(letters_in(folder.path()), "z");
  EXPECT_EQ(names_in(folder.path()).size(), 4) << "after a failed " << failed << " at " << failing;
  return failed;
}

TEST(Saving, AFailureOrAKillAtAnyStepLeavesTheOldOrTheNew) {
  std::set<std::string> actions;
  std::vector<Replacing> changes{{3, 3, kTransformersStem}, {2, 2, kDiffusersStem, false}, {2, 3, kTransformersStem}};
  for (const std::string_view stem : {kTransformersStem, kDiffusersStem}) {
    changes.insert(changes.end(), {{1, 1, stem}, {1, 2, stem}, {2, 1, stem}});
  }
  for (const Replacing& change : changes) {
    SCOPED_TRACE(::testing::Message() << change.old_shards << " to " << change.new_shards << " of " << change.stem);
    for (int failing = 0; !check_failure(change, failing, true).empty(); ++failing) {
      actions.insert(check_failure(change, failing, false));
    }
  }
  EXPECT_EQ(actions, (std::set<std::string>{"create", "create folders", "link", "remove", "rename", "reserve", "sync",
                                            "sync folder", "write"}));
}

TEST(Saving, NothingIsRenamedOrRemovedBeforeWhatItNeedsIsSynced) {
  for (const int shards : {1, 3}) {
    const ScratchFolder folder;
    save(folder.path(), 'o', 3);
    WatchedFileSystem files;
    std::atomic<bool> unsynced_data = false;
    std::string last;
    std::mutex mutex;
    files.before_change = [&](std::string_view action) {
      const std::lock_guard lock(mutex);
      if (action == "write" || action == "sync") unsynced_data = action == "write";
      EXPECT_FALSE(unsynced_data && action == "rename");
      last = action;
    };
    save(folder.path(), 'n', shards, {.file_system = &files});
    EXPECT_EQ(last, "sync folder");
  }
}

TEST(Saving, RemovesOnlyTheReplacedCheckpoint) {
  const ScratchFolder folder;
  for (const char* name : {"notes.txt", "adapter_model.safetensors", "model-backup.safetensors"})
    folder.write(name, "mine");
  save(folder.path(), 'v', 2, {.variant = "fp16"});
  save(folder.path(), 'a', 3);
  EXPECT_EQ(letters_in(folder.path()), "a");
  save(folder.path(), 'b', 1);
  EXPECT_EQ(letters_in(folder.path()), "b");
  EXPECT_EQ(letters_in(folder.path(), "fp16", false), "v");
  EXPECT_EQ(names_in(folder.path()),
            (Names{"adapter_model.safetensors", "config.json", "model-backup.safetensors",
                   "model.fp16-00001-of-00002.safetensors", "model.fp16-00002-of-00002.safetensors",
                   "model.safetensors", "model.safetensors.index.fp16.json", "notes.txt"}));
}

TEST(Saving, SavesIntoOneFolderTakeTurnsAndReadersSeeNoMixture) {
  const ScratchFolder folder;
  save(folder.path(), 'a', 3);
  std::atomic<int> saving = 2;
  const auto keep_saving = [&](char letter) {
    for (int i = 0; i < 10; ++i) EXPECT_NO_THROW(save(folder.path(), letter, 3));
    --saving;
  };
  const std::jthread first(keep_saving, 'a');
  const std::jthread second(keep_saving, 'b');
  while (saving > 0) EXPECT_EQ(letters_in(folder.path(), "", false).size(), 1);
}

TEST(Saving, RefusesNamesThatWouldMisleadBeforeTouchingTheFolder) {
  const ScratchFolder scratch;
  const fs::path folder = scratch.path() / "new";
  for (const char* variant : {"../up", "a\nb", "x-00001-of-00002"}) {
    EXPECT_TRUE(throws<ArgumentError>([&] { save(folder, 'a', 1, {.variant = variant}); }, {"variant"}));
  }
  for (const char* name : {"1", "__metadata__"}) {
    std::vector<OutgoingTensor> tensors = tensors_of('a');
    tensors[0].name = name;
    EXPECT_TRUE(throws<ArgumentError>([&] { save_checkpoint(folder, tensors); }, {name}));
  }
  EXPECT_FALSE(fs::exists(folder));
}

TEST(Reading, ManySmallTensorsTakeFewRequestsInFileOrder) {
  const ScratchFolder folder;
  save_checkpoint(folder.path(), tensors_of('x', 2000));
  WatchedFileSystem files;
  const Checkpoint checkpoint = Checkpoint::open(folder.path(), {"", &files});
  for (const int threads : {1, 2}) {
    std::string values(2000 * kTensorBytes, ' ');
    std::vector<TensorRead> reads;
    for (auto tensor = checkpoint.tensors().rbegin(); tensor != checkpoint.tensors().rend(); ++tensor) {
      reads.push_back({&*tensor, DType::kU8,
                       std::as_writable_bytes(std::span(values)).subspan(reads.size() * kTensorBytes, kTensorBytes)});
    }
    std::mutex mutex;
    std::vector<std::uint64_t> offsets;
    std::atomic<int> in_flight = 0;
    files.before_read = [&](std::uint64_t offset) {
      EXPECT_LE(++in_flight, threads);
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      const std::lock_guard lock(mutex);
      offsets.push_back(offset);
      --in_flight;
    };
    read_tensors(reads, {IoMode::kDirect, threads});
    EXPECT_EQ(values.find_first_not_of('x'), std::string::npos);
    EXPECT_EQ(offsets.size(), 3);
    EXPECT_TRUE(threads > 1 || std::is_sorted(offsets.begin(), offsets.end()));

    files.before_read = [](std::uint64_t) { throw CheckpointError("The disk is gone."); };
    EXPECT_TRUE(throws<CheckpointError>([&] { read_tensors(reads, {IoMode::kDirect, threads}); }, {"gone"}));
  }
}

}  // namespace
}  // namespace headrace::testing

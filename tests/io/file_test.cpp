#include <gtest/gtest.h>
#include <sys/stat.h>

#include <cstring>

#include "headrace/error.h"
#include "headrace/file_system.h"
#include "io/descriptor.h"
#include "io/huge_pages.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace headrace::testing {
namespace {

std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string pattern(std::size_t size) {
  std::string text(size, ' ');
  for (std::size_t i = 0; i < size; ++i) text[i] = static_cast<char>('a' + i * 7 % 23);
  return text;
}

TEST(File, DirectReadsAcceptAShortTailAndFallBackWhenRefused) {
  const ScratchFolder folder;
  const std::string contents = pattern(10'000);
  const auto file = local_file_system().open(folder.write("a", contents));
  const HugePages memory(16'384);
  file->read_at_least(4096, memory.bytes().first(8192), 5904, Transfer::kDirect);
  EXPECT_EQ(text_of(memory.bytes().first(5904)), contents.substr(4096));
  // The kernel refuses a direct request that is not aligned.
  file->read_at_least(3, memory.bytes().subspan(1, 100), 100, Transfer::kDirect);
  EXPECT_EQ(text_of(memory.bytes().subspan(1, 100)), contents.substr(3, 100));
}

TEST(File, GoesOnAfterShortReads) {
  struct Trickle : File {
    const std::filesystem::path& path() const override { return name; }
    std::uint64_t size_bytes() const override { return contents.size(); }
    std::size_t read_some(std::uint64_t offset, std::span<std::byte> buffer, Transfer /*transfer*/) const override {
      return contents.copy(reinterpret_cast<char*>(buffer.data()), std::min<std::size_t>(7, buffer.size()), offset);
    }
    void check_unchanged() const override {}
    bool is_cached(std::uint64_t /*offset*/, std::uint64_t /*bytes*/) const override { return false; }
    std::filesystem::path name = "trickle";
    std::string contents = pattern(100);
  } file;
  std::vector<std::byte> buffer(90);
  file.read(10, buffer);
  EXPECT_EQ(text_of(buffer), file.contents.substr(10));
  EXPECT_TRUE(throws<CheckpointError>([&] { file.read(11, buffer); }, {"trickle", "truncated"}));
}

TEST(File, RetriesOnlyInterruptedCalls) {
  int calls = 0;
  const auto failing_with = [&](int error) {
    return [&, error] {
      errno = error;
      return ++calls < 3 ? -1 : 5;
    };
  };
  EXPECT_EQ(retry_interrupted(failing_with(EINTR)), 5);
  calls = 0;
  EXPECT_EQ(retry_interrupted(failing_with(EIO)), -1);
}

TEST(File, NoticesChangesButNotReplacement) {
  const ScratchFolder folder;
  std::vector<std::byte> buffer(3);
  const auto replaced = local_file_system().open(folder.write("a", "old"));
  local_file_system().rename(folder.write("b", "new"), folder.path() / "a");
  replaced->read(0, buffer);
  EXPECT_EQ(text_of(buffer), "old");

  const auto rewritten = local_file_system().open(folder.path() / "a");
  std::filesystem::last_write_time(folder.write("a", "odd"), std::filesystem::file_time_type());
  EXPECT_TRUE(throws<CheckpointError>([&] { rewritten->read(0, buffer); }, {"changed while it was in use"}));
  const auto truncated = local_file_system().open(folder.path() / "a");
  folder.write("a", "o");
  EXPECT_TRUE(throws<CheckpointError>([&] { truncated->read(0, buffer); }, {"truncated from 3 to 1"}));
}

TEST(File, RefusesAPipeWithoutBlocking) {
  const ScratchFolder folder;
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  EXPECT_TRUE(
      throws<CheckpointError>([&] { local_file_system().open(folder.path() / "pipe"); }, {"not a regular file"}));
}

TEST(File, AnOffloadFileHasNoName) {
  const ScratchFolder folder;
  const auto file = local_file_system().create_unnamed(folder.path());
  file->write(5, std::as_bytes(std::span("abc", 3)), Transfer::kBuffered);
  std::vector<std::byte> buffer(3);
  file->read(5, buffer);
  EXPECT_EQ(text_of(buffer), "abc");
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
}

}  // namespace
}  // namespace headrace::testing

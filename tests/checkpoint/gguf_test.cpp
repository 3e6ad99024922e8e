// A GGUF file through the public interface. tests/python checks the values of every type against the gguf package.
#include <gtest/gtest.h>

#include <numeric>

#include "headrace/checkpoint_reader.h"
#include "headrace/error.h"
#include "headrace/weight_store.h"
#include "support/errors.h"
#include "support/scratch_folder.h"

namespace headrace::testing {
namespace {

constexpr std::int64_t kRows = 3000;
constexpr std::int64_t kColumns = 64;

float value_at(std::int64_t index) { return 0.5F * static_cast<float>(index % 251 - 125); }

template <typename... Fields>
std::string bytes_of(Fields... fields) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  return bytes;
}

std::string text_of(std::string_view text) { return bytes_of(std::uint64_t{text.size()}).append(text); }

// One entry of metadata, and one Q8_0 matrix whose blocks all have the scale 0.5.
std::string file_contents() {
  std::string file = "GGUF" + bytes_of(3U, std::uint64_t{1}, std::uint64_t{1});
  file += text_of("mill.epsilon") + bytes_of(6U, 1e-5F);
  file += text_of("wheel.weight") + bytes_of(2U, kColumns, kRows, 8U, std::uint64_t{0});
  file.resize((file.size() + 31) / 32 * 32);
  for (std::int64_t index = 0; index < kRows * kColumns; ++index) {
    if (index % 32 == 0) file += bytes_of(std::uint16_t{0x3800});
    file += bytes_of(static_cast<std::int8_t>(2 * value_at(index)));
  }
  return file;
}

std::vector<float> all_values(const TensorInfo& tensor) {
  std::vector<float> values(element_count(tensor.shape));
  const TensorRead read{&tensor, DType::kF32, std::as_writable_bytes(std::span(values))};
  read_tensors({&read, 1});
  return values;
}

TEST(Gguf, AFileIsReadStreamedAndConverted) {
  const ScratchFolder folder;
  const Checkpoint checkpoint = Checkpoint::open(folder.write("mill.gguf", file_contents()));
  EXPECT_EQ(checkpoint.metadata().at("mill.epsilon"), "1e-05");
  const TensorInfo& tensor = *checkpoint.find("wheel.weight");
  EXPECT_EQ(tensor.shape, (Shape{kRows, kColumns}));
  std::vector<float> expected(kRows * kColumns);
  for (std::int64_t index = 0; index < std::ssize(expected); ++index) expected[index] = value_at(index);
  EXPECT_EQ(all_values(tensor), expected);

  WeightStore store({100'000});
  const std::vector<float> ones(kColumns, 1);
  std::vector<float> sums(kRows);
  store.add(tensor).multiply({ones.data(), DType::kF32, 1, kColumns}, {{kColumns, kRows}, {1, kColumns}}, {},
                             {sums.data(), DType::kF32, 1, kRows}, {});
  for (std::int64_t row = 0; row < kRows; ++row) {
    ASSERT_EQ(sums[row], std::reduce(&expected[row * kColumns], &expected[row * kColumns] + kColumns)) << row;
  }
  EXPECT_EQ(store.stats().bytes_written, 0);

  const SaveResult saved = convert_checkpoint(checkpoint, folder.path() / "out");
  EXPECT_EQ(all_values(*Checkpoint::open(saved.path).find("wheel.weight")), expected);
}

TEST(Gguf, AFileThatIsCutShortIsRefused) {
  const ScratchFolder folder;
  const std::string contents = file_contents();
  for (const std::size_t size : {std::size_t{4}, std::size_t{50}, std::size_t{500}, contents.size() - 1}) {
    const auto path = folder.write("mill.gguf", contents.substr(0, size));
    EXPECT_TRUE(throws<CheckpointError>([&] { Checkpoint::open(path); }, {"mill.gguf is truncated"}));
  }
}

}  // namespace
}  // namespace headrace::testing

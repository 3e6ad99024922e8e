// What must hold for any file that the parser accepts. tests/python checks each family's names and configuration.
#include <gtest/gtest.h>

#include "headrace/error.h"
#include "headrace/internal/gguf.h"
#include "headrace/text.h"
#include "support/scratch_folder.h"

namespace headrace::testing {
namespace {

// False if it is refused.
bool read_as_model(const std::filesystem::path& path) try {
  const Checkpoint checkpoint = Checkpoint::open(path);
  gguf_configuration(checkpoint);
  WeightStore store({1 << 20});
  for (const GgufNames names : {GgufNames::kModel, GgufNames::kPublished}) {
    for (const StoredWeight& weight : gguf_weights(checkpoint, names)) {
      std::vector<float> values(element_count(weight.shape));
      add_record(store, {weight.name, weight.shape, weight.format}, weight.parts)
          .read(0, std::ssize(values), values.data(), DType::kF32, {});
    }
  }
  return true;
} catch (const CheckpointError& error) {
  EXPECT_EQ(printable(error.what()), error.what());
  return false;
}

TEST(GgufModel, EveryChangeToAByteGivesAModelOrARefusal) {
  const ScratchFolder folder;
  const bool is_exhaustive = std::getenv("HEADRACE_EXHAUSTIVE") != nullptr;
  for (const char* name : {"gguf-mixtral", "gguf-gpt-oss"}) {
    const std::string sample = local_file_system().open(std::filesystem::path(HEADRACE_FUZZ_CORPUS) / name)->read_all();
    ASSERT_TRUE(read_as_model(folder.write("a.gguf", sample)));
    for (std::size_t at = 0; at < sample.size(); at += is_exhaustive ? 1 : 7) {
      for (const int flipped : {0x01, 0x02, 0x80}) {
        std::string changed = sample;
        changed[at] = static_cast<char>(changed[at] ^ flipped);
        EXPECT_NO_THROW(read_as_model(folder.write("a.gguf", changed))) << name << " at " << at;
      }
    }
  }
}

}  // namespace
}  // namespace headrace::testing

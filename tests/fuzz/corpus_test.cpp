#include <gtest/gtest.h>

#include "fuzz/parsers.h"

namespace headrace::testing {
namespace {

// Each file is a valid sample, or an input that the fuzzer once found a fault with.
TEST(Parsers, TheCorpusAndEverySmallChangeToItKeepThePromises) {
  int accepted = 0;
  for (const auto& entry : std::filesystem::directory_iterator(HEADRACE_FUZZ_CORPUS)) {
    SCOPED_TRACE(entry.path().filename());
    const std::string sample = local_file_system().open(entry.path())->read_all();
    accepted += check_parsers(sample);
    for (std::size_t at = 0; at < sample.size(); ++at) {
      check_parsers(sample.substr(0, at));
      for (const char* other : {"", "9", "\x1b", "99999999999999999999"})
        check_parsers(std::string(sample).replace(at, 1, other));
    }
  }
  EXPECT_GE(accepted, 4);
}

}  // namespace
}  // namespace headrace::testing

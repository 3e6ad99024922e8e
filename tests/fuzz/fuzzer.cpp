// Built and run by `make fuzz`.
#include "parsers.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  headrace::testing::check_parsers({reinterpret_cast<const char*>(data), size});
  return 0;
}

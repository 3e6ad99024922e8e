#include "base/heap.h"

#include <malloc.h>

#include <atomic>

namespace headrace {

void trim_heap() {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

void trim_heap_after(std::uint64_t bytes) {
  constexpr std::uint64_t kTrimmedEvery = 256 << 20;
  static std::atomic<std::uint64_t> untrimmed_bytes = 0;
  if ((untrimmed_bytes += bytes) <= kTrimmedEvery) return;
  untrimmed_bytes = 0;
  trim_heap();
}

}  // namespace headrace

#include "io/huge_pages.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

#include "base/arithmetic.h"
#include "headrace/error.h"
#include "headrace/text.h"

namespace headrace {

HugePages::HugePages(std::size_t bytes) {
  const std::size_t mapped = bytes + kHugePageBytes;
  void* const start =
      ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    throw BudgetError(fmt::format("The system refuses {} of memory: {}. Use a smaller budget, or raise 'ulimit -v'.",
                                  format_size(bytes), std::generic_category().message(errno)));
  }
  mapping_ = {static_cast<std::byte*>(start), mapped};
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  bytes_ = mapping_.subspan(round_up(address, kHugePageBytes) - address, bytes);
  // Whole huge pages only, so that a partial one at the end cannot take more memory than was asked for.
  ::madvise(bytes_.data(), round_down(bytes, kHugePageBytes), MADV_HUGEPAGE);
}

HugePages::~HugePages() { ::munmap(mapping_.data(), mapping_.size()); }

}  // namespace headrace

#include <fmt/format.h>

#include "base/ascii.h"
#include "headrace/error.h"
#include "headrace/file_system.h"
#include "headrace/text.h"

namespace headrace {

IoMode parse_io_mode(std::string_view text) {
  const std::string name = lower_case(trimmed(text));
  if (name == "auto") return IoMode::kAuto;
  if (name == "direct") return IoMode::kDirect;
  if (name == "cached") return IoMode::kCached;
  throw ArgumentError(fmt::format("{} is not an I/O mode. Use 'auto', 'direct' or 'cached'.", in_quotes(text)));
}

void File::read_at_least(std::uint64_t offset, std::span<std::byte> buffer, std::size_t needed_bytes,
                         Transfer transfer) const {
  for (std::size_t done = 0; done < needed_bytes;) {
    // A short read can leave the rest unaligned.
    if (done % kDirectAlignment != 0) transfer = Transfer::kBuffered;
    const std::size_t count = read_some(offset + done, buffer.subspan(done), transfer);
    if (count == 0) {
      check_unchanged();
      throw CheckpointError(
          fmt::format("{} is truncated: it ends before byte {}, which is needed. Restore it, and load it again.",
                      printable(path().string()), format_count(offset + needed_bytes)));
    }
    done += count;
  }
  check_unchanged();
}

}  // namespace headrace

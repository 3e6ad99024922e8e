// The nameless file that holds weights with no other place to rest. Not thread-safe, but for `file()`.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>

#include "base/arithmetic.h"
#include "base/free_ranges.h"
#include "headrace/weight_store.h"

namespace headrace::detail {

class SpillFile {
 public:
  explicit SpillFile(std::shared_ptr<WritableFile> file) : file_(std::move(file)) {}

  WritableFile& file() const { return *file_; }

  // The extent has room for the padding of a direct write.
  Extent take(std::uint64_t bytes) {
    return file_extent(file_, free_.take_lowest(round_up(bytes, kDirectAlignment), kDirectAlignment).value(), bytes);
  }
  void give_back(const Extent& extent) { free_.give_back(extent.offset, round_up(extent.bytes, kDirectAlignment)); }

 private:
  std::shared_ptr<WritableFile> file_;
  FreeRanges free_{std::numeric_limits<std::int64_t>::max()};
};

}  // namespace headrace::detail

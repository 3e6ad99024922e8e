// The unit in which training state is worked on, wherever it rests.
#pragma once

#include <algorithm>

#include "base/arithmetic.h"
#include "train/disk.h"

namespace headrace::detail {

// The same range of several slices of one size: where it lies in memory, or else in a lane's buffer.
class Chunk {
 public:
  Chunk(Disk* disk, std::int64_t number, std::int64_t step, std::int64_t size, std::span<std::byte> buffer)
      : index(number), first(number * step), count(std::min(step, size - first)), disk_(disk), free_(buffer.data()) {}

  // Unless `keep` is set, the contents of the result are unspecified.
  std::byte* open(const Slice& slice, bool keep) {
    if (slice.memory) return slice.memory.get() + first * element_bytes(slice.dtype);
    std::byte* const place = free_;
    free_ += round_up(count * element_bytes(slice.dtype), kDirectAlignment);
    if (keep) disk_->read(slice, first, count, place);
    return place;
  }
  std::span<float> floats(const Slice& slice, bool keep) {
    return {reinterpret_cast<float*>(open(slice, keep)), static_cast<std::size_t>(count)};
  }
  void save(const Slice& slice, const void* opened) const {
    if (!slice.memory) disk_->write(slice, first, count, static_cast<const std::byte*>(opened));
  }
  std::byte* fill(const Slice& slice, const Weight& source, std::int64_t source_first) {
    std::byte* const place = open(slice, false);
    source.read(source_first + first, count, place, slice.dtype, {});
    save(slice, place);
    return place;
  }

  const std::int64_t index;
  const std::int64_t first;
  const std::int64_t count;

 private:
  Disk* disk_;
  std::byte* free_;
};

}  // namespace headrace::detail

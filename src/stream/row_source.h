// Where some rows of a weight rest, and how they get from there into a block of memory. Immutable.
#pragma once

#include <memory>
#include <optional>

#include "headrace/internal/codec.h"
#include "headrace/internal/records.h"
#include "io/arena.h"

namespace headrace::detail {

class RowSource {
 public:
  // Stands for rows that rest nowhere.
  RowSource() = default;
  RowSource(StoredRows stored, std::int64_t columns);

  explicit operator bool() const { return stored_ != nullptr; }
  StorageFormat format() const { return stored_->format; }
  std::int64_t rows() const { return rows_; }
  // Counted from where the planes' grids begin.
  std::int64_t first_row() const { return first_row_; }
  // That of the first plane. Null if it rests in none.
  std::shared_ptr<const File> file() const { return stored_->planes.front().source->file(); }
  // `first` counts from this source's own first row.
  RowSource part(std::int64_t first, std::int64_t rows) const;

  std::uint64_t stored_bytes() const;
  // A block of slot_bytes(memory_bytes()) has room for any read of these rows.
  std::uint64_t memory_bytes() const;
  // The most that a buffered read of any `rows` of them needs.
  std::uint64_t most_buffered_bytes(std::int64_t rows) const;
  bool is_cached() const;

  // The rows as they lie, if they are in memory already and aligned for their codec.
  std::optional<EncodedRows> in_place() const;
  // A buffered read is a copy, which several threads may share.
  EncodedRows read(Block block, Transfer transfer, int threads = 1) const;
  // For rows of at most kLargestBouncedRead that lie in a wider plain format in memory.
  EncodedRows read_widened(Block block, Transfer transfer, StorageFormat wide) const;

 private:
  const std::vector<Plane>& planes() const { return encoding_of(format()).planes; }
  ByteRange range_of(std::size_t plane) const;
  EncodedRows described() const;

  std::shared_ptr<const StoredRows> stored_;
  std::int64_t columns_ = 0;
  std::int64_t first_row_ = 0;
  std::int64_t rows_ = 0;
};

}  // namespace headrace::detail

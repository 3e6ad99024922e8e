// Where the bytes of a weight's values lie, for each format. How they become values is the codec's business.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "headrace/storage.h"

namespace headrace {

inline constexpr std::size_t kMostPlanes = 8;
// As the size of a block: all the rows, or all the columns.
inline constexpr std::int64_t kWholeDimension = std::int64_t{1} << 62;

struct ByteRange {
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

// One of the arrays that a weight is stored as, such as its codes or its scales. It divides the matrix into a grid of
// blocks, and stores them one grid row after another. A block at an edge is stored whole.
struct Plane {
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 1;
  std::uint64_t block_bytes = 0;
  std::uint64_t trailing_bytes = 0;  // After each grid row.
  int alignment = 1;                 // That the codec needs of the plane's address.

  // The bytes from one grid row to the next.
  std::uint64_t stride(std::int64_t columns) const;
  // The part of the plane that these rows need. Neighbouring rows may need some of the same bytes.
  ByteRange bytes_of(std::int64_t first_row, std::int64_t rows, std::int64_t columns) const;
};

struct Encoding {
  std::string name;           // For messages.
  std::vector<Plane> planes;  // The largest comes first. There are at most kMostPlanes.

  // Panels are cut at multiples of this many rows, so that they share no block of the first plane.
  std::int64_t row_step() const;
  // Decoding begins at multiples of this many columns.
  std::int64_t column_step() const;
  // The bytes of the planes that every row needs whole, and of which each panel therefore has a copy.
  std::uint64_t shared_bytes(std::int64_t columns) const;
  // Whether each row is one run of bytes that no other row needs.
  bool is_row_by_row() const { return planes.size() == 1 && planes[0].block_rows == 1; }
};

// The result lives as long as the process.
const Encoding& encoding_of(StorageFormat format);

// Whether the format is an array of its dtype and nothing else.
inline bool is_plain(StorageFormat format) { return format == StorageFormat{format.dtype}; }

// The narrowest dtype that holds the format's values exactly.
inline DType value_dtype(StorageFormat format) { return is_plain(format) ? format.dtype : DType::kF32; }

// How many values a row has when a tensor in this format is treated as a matrix.
std::int64_t row_length(StorageFormat format, const Shape& shape);

// The fewest values that can be read or written in the format apart from the others: one if it is plain, or else a row.
std::int64_t unit_values(StorageFormat format, const Shape& shape);

}  // namespace headrace

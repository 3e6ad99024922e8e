// Tensors that hold nothing, and only say where in other tensors each of their values lies. Everything here is pure and
// immutable. Only headrace's own adapters may use this header, which can change in any release.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "headrace/weight_store.h"

namespace headrace::internal {

// A strided view of a block of values. The block is a source (a contiguous tensor that the caller knows by a number),
// or zeros, or is put together from other arrangements. Copies share the block.
class Arrangement {
 public:
  struct Piece;

  // `count` consecutive values of a source, from `first` on, which are those from `place` on in row-major order.
  struct Run {
    std::int64_t place = 0;
    std::int64_t source = 0;
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  static Arrangement of_source(std::int64_t number, const Shape& shape);
  static Arrangement zeros(const Shape& shape);
  // These four give contiguous results, as PyTorch's operators do. They throw ArgumentError if the shapes do not fit.
  static Arrangement concatenate(std::span<const Arrangement> parts, std::size_t dim);
  static Arrangement stack(std::span<const Arrangement> parts, std::size_t dim);
  Arrangement index_select(std::size_t dim, std::span<const std::int64_t> indices) const;
  Arrangement contiguous() const;

  // Another view of the same block. Throws RangeError if it reaches beyond that.
  Arrangement viewed(View view) const;
  const View& view() const { return view_; }

  // Its values in row-major order. None if some are zeros, or if there would be more than `most_runs`.
  std::optional<std::vector<Run>> runs(std::size_t most_runs) const;
  // The size of the largest matrix that it, or a block that it is made from, shows transposed. 0 if there is none.
  std::int64_t transposed_values() const;

  // The number of the source that the block is, if it is one.
  std::optional<std::int64_t> source() const;
  // What makes up the block's values from `first` up to `end`. Empty for a source, and for zeros.
  std::vector<Piece> pieces_within(std::int64_t first, std::int64_t end) const;

 private:
  struct Block;
  Arrangement(Block block, const Shape& shape);

  std::shared_ptr<const Block> block_;
  View view_;
};

// The values of `from`, and their place in a block. Both views have the same sizes.
struct Arrangement::Piece {
  Arrangement from;
  View place;
};

// Makes two views of the same sizes pair the same values with the fewest dimensions, but at least one. They are ordered
// by their strides in `from`, the largest first.
void simplify(View& from, View& to);

// Calls `visit` with the offsets in both views of each entry of their first `dims` dimensions, until it returns false.
// Returns whether it never did.
bool for_each_entry(const View& from, const View& to, std::size_t dims,
                    const std::function<bool(std::int64_t, std::int64_t)>& visit);

// The view of all the values of a contiguous tensor.
View row_major(const Shape& shape);

// How many values lie from a view's first to its last.
std::int64_t span_of(const View& view);

// The part of a view that a box covers, given as the first index and the one after the last for each dimension.
View part_of(View view, std::span<const std::pair<std::int64_t, std::int64_t>> box);

}  // namespace headrace::internal

#include "headrace/internal/arrangement.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "headrace/error.h"
#include "headrace/internal/tiles.h"
#include "headrace/text.h"

namespace headrace::internal {

struct Arrangement::Block {
  std::optional<std::int64_t> source{};
  std::vector<Piece> pieces{};  // They cover the block, unless it is a source or zeros.
  std::int64_t count = 0;
};

namespace {

using Run = Arrangement::Run;

void check_dimension(std::size_t dim, std::size_t dims) {
  if (dim >= dims) throw ArgumentError(fmt::format("There is no dimension {} among {}. Name another.", dim, dims));
}

// Adds the runs of `count` values of a block from `first` on, which go to `place`. Returns false to give up.
bool collect_runs(const Arrangement& block, std::int64_t first, std::int64_t count, std::int64_t place,
                  std::size_t most_runs, std::vector<Run>& runs) {
  if (const std::optional<std::int64_t> source = block.source()) {
    runs.push_back({place, *source, first, count});
    return runs.size() <= most_runs;
  }
  const std::vector<Arrangement::Piece> pieces = block.pieces_within(first, first + count);
  return !pieces.empty() && std::ranges::all_of(pieces, [&](const Arrangement::Piece& piece) {
    View from = piece.from.view();
    View to = piece.place;
    simplify(from, to);
    const bool has_runs = from.strides.back() == 1 && to.strides.back() == 1;
    const std::int64_t length = has_runs ? from.sizes.back() : 1;
    return for_each_entry(from, to, from.sizes.size() - (has_runs ? 1 : 0), [&](std::int64_t at, std::int64_t target) {
      return collect_runs(piece.from, at, length, place + target - first, most_runs, runs);
    });
  });
}

}  // namespace

Arrangement::Arrangement(Block block, const Shape& shape) : view_(row_major(shape)) {
  block.count = element_count(shape);
  std::erase_if(block.pieces, [](const Piece& piece) { return span_of(piece.place) == 0; });
  block_ = std::make_shared<const Block>(std::move(block));
}

Arrangement Arrangement::of_source(std::int64_t number, const Shape& shape) { return {Block{number}, shape}; }

Arrangement Arrangement::zeros(const Shape& shape) { return {Block{}, shape}; }

Arrangement Arrangement::concatenate(std::span<const Arrangement> parts, std::size_t dim) {
  if (parts.empty()) throw ArgumentError("There are no tensors to join. Give at least one.");
  Shape shape = parts.front().view_.sizes;
  check_dimension(dim, shape.size());
  std::int64_t total = 0;
  for (const Arrangement& part : parts) {
    const Shape& sizes = part.view_.sizes;
    if (sizes.size() == shape.size()) shape[dim] = sizes[dim];
    if (sizes != shape) {
      throw ArgumentError(fmt::format("Tensors of the shapes {} and {} cannot be joined along dimension {}.",
                                      format_shape(parts.front().view_.sizes), format_shape(sizes), dim));
    }
    total += sizes[dim];
  }
  shape[dim] = total;
  Block block;
  View place = row_major(shape);
  for (const Arrangement& part : parts) {
    place.sizes = part.view_.sizes;
    block.pieces.push_back({part, place});
    place.offset += place.sizes[dim] * place.strides[dim];
  }
  return {std::move(block), shape};
}

Arrangement Arrangement::stack(std::span<const Arrangement> parts, std::size_t dim) {
  std::vector<Arrangement> entries(parts.begin(), parts.end());
  for (Arrangement& entry : entries) {
    View& view = entry.view_;
    check_dimension(dim, view.sizes.size() + 1);
    view.sizes.insert(view.sizes.begin() + static_cast<std::ptrdiff_t>(dim), 1);
    view.strides.insert(view.strides.begin() + static_cast<std::ptrdiff_t>(dim), 0);
  }
  return concatenate(entries, dim);
}

Arrangement Arrangement::index_select(std::size_t dim, std::span<const std::int64_t> indices) const {
  check_dimension(dim, view_.sizes.size());
  const std::int64_t size = view_.sizes[dim];
  std::vector<Arrangement> entries(1, *this);
  entries.front().view_.sizes[dim] = 0;  // It gives the shape if there are no indices.
  for (const std::int64_t index : indices) {
    if (index < -size || index >= size) {
      throw ArgumentError(fmt::format("Index {} is out of range for a dimension of size {}.", index, size));
    }
    View& entry = entries.emplace_back(*this).view_;
    entry.sizes[dim] = 1;
    entry.offset += (index < 0 ? index + size : index) * entry.strides[dim];
  }
  return concatenate(entries, dim);
}

Arrangement Arrangement::contiguous() const {
  return {Block{.pieces = {{*this, row_major(view_.sizes)}}}, view_.sizes};
}

Arrangement Arrangement::viewed(View view) const {
  const auto is_negative = [](std::int64_t number) { return number < 0; };
  const bool is_valid = view.sizes.size() == view.strides.size() && view.offset >= 0 &&
                        std::ranges::none_of(view.sizes, is_negative) &&
                        std::ranges::none_of(view.strides, is_negative);
  if (!is_valid || (span_of(view) > 0 && view.offset + span_of(view) > block_->count)) {
    throw RangeError(fmt::format("A view of the shape {} does not lie within its {} values. Check its strides.",
                                 format_shape(view.sizes), block_->count));
  }
  Arrangement other = *this;
  other.view_ = std::move(view);
  return other;
}

std::optional<std::vector<Run>> Arrangement::runs(std::size_t most_runs) const {
  std::vector<Run> found;
  const std::int64_t count = element_count(view_.sizes);
  if (count > 0 && !collect_runs(contiguous(), 0, count, 0, most_runs, found)) return std::nullopt;
  std::ranges::sort(found, {}, &Run::place);
  std::vector<Run> joined;
  for (const Run& run : found) {
    if (!joined.empty() && joined.back().source == run.source &&
        joined.back().first + joined.back().count == run.first) {
      joined.back().count += run.count;
    } else {
      joined.push_back(run);
    }
  }
  return joined;
}

std::int64_t Arrangement::transposed_values() const {
  View from = view_;
  View to = row_major(view_.sizes);
  simplify(from, to);
  std::int64_t most = to.strides.back() == 1 ? 0 : to.sizes.back() * to.strides.back();
  for (const Piece& piece : block_->pieces) most = std::max(most, piece.from.transposed_values());
  return most;
}

std::optional<std::int64_t> Arrangement::source() const { return block_->source; }

std::vector<Arrangement::Piece> Arrangement::pieces_within(std::int64_t first, std::int64_t end) const {
  std::vector<Piece> found;
  for (const Piece& piece : block_->pieces) {
    if (piece.place.offset >= end || piece.place.offset + span_of(piece.place) <= first) continue;
    for (const Box& box : boxes_within(piece.place, first, end)) {
      found.push_back({piece.from.viewed(part_of(piece.from.view_, box)), part_of(piece.place, box)});
    }
  }
  return found;
}

void simplify(View& from, View& to) {
  std::vector<std::size_t> dims(from.sizes.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::erase_if(dims, [&](std::size_t dim) { return from.sizes[dim] == 1; });
  std::ranges::stable_sort(dims, std::greater(), [&](std::size_t dim) { return from.strides[dim]; });
  Shape sizes;
  Shape from_strides;
  Shape to_strides;
  for (const std::size_t dim : dims) {
    const std::int64_t size = from.sizes[dim];
    if (!sizes.empty() && from_strides.back() == size * from.strides[dim] &&
        to_strides.back() == size * to.strides[dim]) {
      sizes.back() *= size;
      from_strides.back() = from.strides[dim];
      to_strides.back() = to.strides[dim];
    } else {
      sizes.push_back(size);
      from_strides.push_back(from.strides[dim]);
      to_strides.push_back(to.strides[dim]);
    }
  }
  if (sizes.empty()) sizes = from_strides = to_strides = {1};
  from = {sizes, std::move(from_strides), from.offset};
  to = {std::move(sizes), std::move(to_strides), to.offset};
}

bool for_each_entry(const View& from, const View& to, std::size_t dims,
                    const std::function<bool(std::int64_t, std::int64_t)>& visit) {
  if (span_of(from) == 0) return true;
  Shape index(dims, 0);
  for (std::int64_t at = from.offset, target = to.offset; visit(at, target);) {
    std::size_t dim = dims;
    for (; dim > 0 && index[dim - 1] + 1 == from.sizes[dim - 1]; --dim) {
      at -= index[dim - 1] * from.strides[dim - 1];
      target -= index[dim - 1] * to.strides[dim - 1];
      index[dim - 1] = 0;
    }
    if (dim == 0) return true;
    ++index[dim - 1];
    at += from.strides[dim - 1];
    target += to.strides[dim - 1];
  }
  return false;
}

View row_major(const Shape& shape) {
  View view{shape, Shape(shape.size(), 1)};
  for (std::size_t dim = shape.size(); dim > 1; --dim) {
    view.strides[dim - 2] = view.strides[dim - 1] * std::max<std::int64_t>(shape[dim - 1], 1);
  }
  return view;
}

std::int64_t span_of(const View& view) {
  std::int64_t span = 1;
  for (std::size_t dim = 0; dim < view.sizes.size(); ++dim) {
    if (view.sizes[dim] == 0) return 0;
    span += (view.sizes[dim] - 1) * view.strides[dim];
  }
  return span;
}

View part_of(View view, std::span<const std::pair<std::int64_t, std::int64_t>> box) {
  for (std::size_t dim = 0; dim < box.size(); ++dim) {
    view.sizes[dim] = box[dim].second - box[dim].first;
    view.offset += box[dim].first * view.strides[dim];
  }
  return view;
}

}  // namespace headrace::internal

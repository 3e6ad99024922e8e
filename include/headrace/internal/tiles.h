// Cutting an operator's work into parts, so that it never needs a large weight whole. Everything here is a pure
// function. Only headrace's own adapters may use this header, which can change in any release.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "headrace/weight_store.h"

namespace headrace::internal {

// A block of a tensor: for each dimension, the first index and the one after the last.
using Box = std::vector<std::pair<std::int64_t, std::int64_t>>;

// No budget is so small that an operator has to cut operands of this many bytes.
inline constexpr std::uint64_t kLeastTileBytes = 16 << 10;

// How many bytes of weights an operator takes at once, if it can work in parts.
std::uint64_t tile_bytes(std::uint64_t budget_bytes);

// Cuts `sizes` into a regular grid of boxes, in row-major order. Each entry of `strides` belongs to one operand, and
// has 0 where that operand is broadcast. In every box, each operand's first and last value lie within `most_values`.
std::vector<Box> tiles(const Shape& sizes, std::span<const Shape> strides, std::int64_t most_values);

// Some of a convolution's weight, and the channels that it takes and gives.
struct ConvolutionBlock {
  Box weight;
  std::pair<std::int64_t, std::int64_t> inputs;
  std::pair<std::int64_t, std::int64_t> outputs;
  std::int64_t groups = 1;
};

// Cuts a convolution's weight along its two dimensions of channels, into blocks of at most `most_values`, or else of
// one kernel each. They are in the order in which they rest. There are none if the shapes do not fit each other.
std::vector<ConvolutionBlock> convolution_blocks(const Shape& input, const Shape& weight, bool is_transposed,
                                                 std::int64_t groups, std::int64_t most_values);

// The height and width of a 2-D convolution's output, if that has so few positions that a product with the input's
// patches is quicker than copying and reordering the weight. The last three have one number, or one for each side.
std::optional<Shape> output_sides_for_product(const Shape& input, const Shape& weight, const Shape& stride,
                                              const Shape& padding, const Shape& dilation);

// False only if it is certain that the view shows no value twice.
bool may_repeat_values(const View& view);

// The boxes of a view that together show its values from `first` up to `end` of the weight, and no others.
std::vector<Box> boxes_within(const View& view, std::int64_t first, std::int64_t end);

// The entries of a table's first dimension that an edit chooses by their numbers.
struct ChosenRows {
  std::vector<std::int64_t> rows;    // Each once, in increasing order.
  std::vector<std::int64_t> places;  // For each number, where its row is in `rows`.
};

// The edit works on a copy of those rows. That is outside the budget, so it may have no more values than a tile, or
// than the largest ordinary tensor among the operands. Negative numbers count from the end if `wraps`. There is no
// result if the copy would be larger, if there is no number, or if one is out of range.
std::optional<ChosenRows> choose_rows(const Shape& table, std::span<const std::int64_t> numbers, bool wraps,
                                      std::int64_t tile_values, std::int64_t largest_operand_values);

// A weight's name, and the bytes of it that an operator asked for.
using Need = std::pair<std::string, std::uint64_t>;

// The sentence that goes before a BudgetError's own, to say who asked and for what.
std::string describe_needs(std::string_view operator_name, std::span<const Need> needs);

}  // namespace headrace::internal

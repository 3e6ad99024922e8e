#include "headrace/internal/tiles.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "headrace/text.h"

namespace headrace::internal {
namespace {

// Larger tiles are no faster: the cost of starting an operator is already under a hundredth of its work.
constexpr std::uint64_t kMostTileBytes = 16 * kMiB;
// Convolution kernels work on so many channels at once, and pad any that are left over.
constexpr std::int64_t kChannelStep = 64;

// The distance from an operand's first value to its last, in a box of these sizes.
std::int64_t reach(const Shape& sizes, const Shape& strides) {
  std::int64_t distance = 0;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) distance += (sizes[dim] - 1) * strides[dim];
  return distance;
}

// The dimensions that have several entries, the one whose entries lie furthest apart first.
std::vector<std::size_t> outermost_first(const Shape& sizes, const Shape& strides) {
  std::vector<std::size_t> dims(sizes.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::erase_if(dims, [&](std::size_t dim) { return sizes[dim] == 1; });
  std::stable_sort(dims.begin(), dims.end(), [&](std::size_t a, std::size_t b) { return strides[a] > strides[b]; });
  return dims;
}

// Cutting the outermost dimension first keeps a tile's values together in the file.
void shrink_to_fit(Shape& tile, const Shape& strides, std::int64_t most_values) {
  for (const std::size_t dim : outermost_first(tile, strides)) {
    const std::int64_t excess = reach(tile, strides) + 1 - most_values;
    if (excess <= 0) return;
    tile[dim] = std::max<std::int64_t>(1, tile[dim] - (excess + strides[dim] - 1) / strides[dim]);
  }
}

// `box` is whole in `dims`, has one entry of every other dimension, and starts at `offset` in the weight.
void collect_within(const View& view, std::span<const std::size_t> dims, Box box, std::int64_t offset,
                    std::pair<std::int64_t, std::int64_t> range, std::vector<Box>& found) {
  const auto [first, end] = range;
  if (dims.empty()) {
    if (first <= offset && offset < end) found.push_back(std::move(box));
    return;
  }
  const std::size_t dim = dims.front();
  const std::int64_t stride = view.strides[dim];
  std::int64_t entry_reach = 0;
  for (const std::size_t inner : dims.subspan(1)) entry_reach += (view.sizes[inner] - 1) * view.strides[inner];
  const auto first_entry_from = [&](std::int64_t place) {
    return std::clamp<std::int64_t>((place - offset + stride - 1) / stride, 0, view.sizes[dim]);
  };
  const std::int64_t whole_first = first_entry_from(first);
  const std::int64_t whole_end = first_entry_from(end - entry_reach);
  for (std::int64_t entry = first_entry_from(first - entry_reach); entry < first_entry_from(end);) {
    if (whole_first <= entry && entry < whole_end) {
      box[dim] = {entry, whole_end};
      found.push_back(box);
    } else {
      box[dim] = {entry, entry + 1};
      collect_within(view, dims.subspan(1), box, offset + entry * stride, range, found);
    }
    entry = box[dim].second;
  }
}

}  // namespace

std::uint64_t tile_bytes(std::uint64_t budget_bytes) {
  return std::clamp(budget_bytes / 4, kLeastTileBytes, kMostTileBytes);
}

std::vector<Box> tiles(const Shape& sizes, std::span<const Shape> strides, std::int64_t most_values) {
  if (element_count(sizes) == 0) return {};
  Shape tile = sizes;
  for (const Shape& operand : strides) shrink_to_fit(tile, operand, std::max<std::int64_t>(most_values, 1));
  std::vector<Box> boxes(1);
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    std::vector<Box> longer;
    for (const Box& box : boxes) {
      for (std::int64_t first = 0; first < sizes[dim]; first += tile[dim]) {
        longer.emplace_back(box).emplace_back(first, std::min(first + tile[dim], sizes[dim]));
      }
    }
    boxes = std::move(longer);
  }
  return boxes;
}

std::optional<Shape> output_sides_for_product(const Shape& input, const Shape& weight, const Shape& stride,
                                              const Shape& padding, const Shape& dilation) {
  constexpr std::int64_t kMostPositions = 64;
  const auto fits = [](const Shape& each) { return each.size() == 1 || each.size() == 2; };
  if (input.size() != 4 || weight.size() != 4 || input[1] != weight[1]) return std::nullopt;
  if (!fits(stride) || !fits(padding) || !fits(dilation)) return std::nullopt;
  Shape sides;
  for (const std::size_t side : {0, 1}) {
    const auto of = [side](const Shape& each) { return each[side % each.size()]; };
    const std::int64_t span = input[2 + side] + 2 * of(padding) - of(dilation) * (weight[2 + side] - 1) - 1;
    if (span < 0 || of(stride) < 1) return std::nullopt;
    sides.push_back(span / of(stride) + 1);
  }
  const std::int64_t positions = input[0] * sides[0] * sides[1];
  return positions > 0 && positions <= kMostPositions ? std::optional(sides) : std::nullopt;
}

std::vector<ConvolutionBlock> convolution_blocks(const Shape& input, const Shape& weight, bool is_transposed,
                                                 std::int64_t groups, std::int64_t most_values) {
  if (weight.size() < 3 || input.size() != weight.size() || element_count(input) == 0 || element_count(weight) == 0 ||
      groups < 1 || weight[0] % groups != 0 || input[1] != (is_transposed ? weight[0] : weight[1] * groups)) {
    return {};
  }
  // As [groups, rows of each, columns], a tile is whole groups, or whole rows of one group, or a part of one row.
  const std::int64_t rows = weight[0] / groups;
  const std::int64_t columns = weight[1];
  const Shape strides[] = {{rows * columns, columns, 1}};
  std::int64_t most_kernels = std::max<std::int64_t>(1, most_values / (element_count(weight) / weight[0] / columns));
  if (most_kernels < rows * columns && most_kernels > kChannelStep * columns) {
    most_kernels -= most_kernels % (kChannelStep * columns);
  }
  std::vector<ConvolutionBlock> blocks;
  for (const Box& tile : tiles({groups, rows, columns}, strides, most_kernels)) {
    const auto [first, end] = tile[0];
    const std::pair of_rows(first * rows + tile[1].first, (end - 1) * rows + tile[1].second);
    const std::pair of_columns(first * columns + tile[2].first, (end - 1) * columns + tile[2].second);
    Box box{of_rows, tile[2]};
    for (std::size_t dim = 2; dim < weight.size(); ++dim) box.emplace_back(0, weight[dim]);
    blocks.push_back({box, is_transposed ? of_rows : of_columns, is_transposed ? of_columns : of_rows, end - first});
  }
  return blocks;
}

bool may_repeat_values(const View& view) {
  std::int64_t inner_reach = reach(view.sizes, view.strides);
  for (const std::size_t dim : outermost_first(view.sizes, view.strides)) {
    inner_reach -= (view.sizes[dim] - 1) * view.strides[dim];
    if (view.strides[dim] <= inner_reach) return element_count(view.sizes) > 0;
  }
  return false;
}

std::vector<Box> boxes_within(const View& view, std::int64_t first, std::int64_t end) {
  std::vector<Box> found;
  if (element_count(view.sizes) == 0) return found;
  Box whole;
  for (const std::int64_t size : view.sizes) whole.emplace_back(0, size);
  std::vector<std::size_t> dims = outermost_first(view.sizes, view.strides);
  // All entries of a broadcast dimension lie in the same place, so it stays whole.
  std::erase_if(dims, [&](std::size_t dim) { return view.strides[dim] == 0; });
  collect_within(view, dims, std::move(whole), view.offset, {first, end}, found);
  return found;
}

std::optional<ChosenRows> choose_rows(const Shape& table, std::span<const std::int64_t> numbers, bool wraps,
                                      std::int64_t tile_values, std::int64_t largest_operand_values) {
  if (table.empty() || numbers.empty()) return std::nullopt;
  const std::int64_t count = table.front();
  ChosenRows chosen;
  for (const std::int64_t number : numbers) {
    if (number < (wraps ? -count : 0) || number >= count) return std::nullopt;
    chosen.places.push_back(number < 0 ? number + count : number);
  }
  std::vector<std::int64_t>& rows = chosen.rows = chosen.places;
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  if (std::ssize(rows) * (element_count(table) / count) > std::max(tile_values, largest_operand_values)) {
    return std::nullopt;
  }
  for (std::int64_t& place : chosen.places) place = std::ranges::lower_bound(rows, place) - rows.begin();
  return chosen;
}

std::string describe_needs(std::string_view operator_name, std::span<const Need> needs) {
  std::string list;
  for (std::size_t i = 0; i < needs.size(); ++i) {
    if (i > 0) list += i + 1 == needs.size() ? " and " : ", ";
    list += fmt::format("{} of {}", format_size(needs[i].second), in_quotes(needs[i].first));
  }
  return fmt::format("{} needs {} in memory at once.", printable(operator_name), list);
}

}  // namespace headrace::internal

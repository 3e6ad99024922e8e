#include "quantized/bitsandbytes_planes.h"

#include <algorithm>
#include <cstring>

#include "quantized/layer.h"
#include "stream/computed_extent.h"

namespace headrace::quantized {
namespace {

// Enough for the scales of a whole panel of the usual size, so that each takes one read of each tensor.
constexpr std::int64_t kMostBytesAtOnce = std::int64_t{512} << 10;

struct Range {
  std::int64_t first;
  std::int64_t count;
};

// The blocks that a range of elements lies in.
Range blocks_around(Range range, std::int64_t block_size) {
  const std::int64_t first = range.first / block_size;
  return {first, (range.first + range.count - 1) / block_size + 1 - first};
}

template <typename Element>
bool is_cached(const Extent& extent, Range range) {
  return extent.source->is_cached(extent.offset + range.first * sizeof(Element), range.count * sizeof(Element));
}

std::vector<float> scales_of_blocks(const BlockScales& blocks, Range range) {
  if (!blocks.nested) return read_elements<float>(blocks.stored, range.first, range.count);
  const NestedScales& nested = *blocks.nested;
  const Range outer = blocks_around(range, nested.block_size);
  const auto bytes = read_elements<std::uint8_t>(blocks.stored, range.first, range.count);
  const auto table = read_elements<float>(nested.table, 0, 256);
  const auto outer_scales = read_elements<float>(nested.scales, outer.first, outer.count);
  std::vector<float> scales(range.count);
  for (std::int64_t block = 0, at = 0; block < outer.count; ++block) {
    const std::int64_t end = std::min(range.count, (outer.first + block + 1) * nested.block_size - range.first);
    for (; at < end; ++at) scales[at] = table[bytes[at]] * outer_scales[block];
  }
  // A pass of its own keeps a compiler from fusing it with the product, which the library rounds.
  for (float& scale : scales) scale += nested.offset;
  return scales;
}

bool are_cached(const BlockScales& blocks, Range range) {
  if (!blocks.nested) return is_cached<float>(blocks.stored, range);
  return is_cached<std::uint8_t>(blocks.stored, range) &&
         is_cached<float>(blocks.nested->scales, blocks_around(range, blocks.nested->block_size));
}

}  // namespace

Extent scales_of_groups(BlockScales blocks, std::int64_t values, std::int64_t group_size) {
  const std::int64_t groups_per_block = blocks.block_size / group_size;
  if (!blocks.nested && groups_per_block == 1) return blocks.stored;
  const auto shared = std::make_shared<const BlockScales>(std::move(blocks));
  const auto write = [shared, groups_per_block](std::int64_t first, std::int64_t count,
                                                std::span<std::byte> destination) {
    const Range range = blocks_around({first, count}, groups_per_block);
    const std::vector<float> scales = scales_of_blocks(*shared, range);
    if (groups_per_block == 1) {
      std::memcpy(destination.data(), scales.data(), destination.size());
      return;
    }
    for (std::int64_t at = 0; at < count; ++at) {
      std::memcpy(&destination[at * sizeof(float)], &scales[(first + at) / groups_per_block - range.first],
                  sizeof(float));
    }
  };
  const auto cached = [shared, groups_per_block](std::int64_t first, std::int64_t count) {
    return are_cached(*shared, blocks_around({first, count}, groups_per_block));
  };
  return computed_extent({values / group_size, sizeof(float), kMostBytesAtOnce / sizeof(float), write, cached});
}

Extent codes_in_rows(const Extent& codes, std::int64_t rows, std::int64_t columns) {
  const std::int64_t row_bytes = (columns + 1) / 2;
  if (columns % 2 == 0) return codes;
  const auto stored_bytes = [columns](std::int64_t first, std::int64_t count) {
    return blocks_around({first * columns, count * columns}, 2);
  };
  const auto write = [=](std::int64_t first, std::int64_t count, std::span<std::byte> destination) {
    const Range range = stored_bytes(first, count);
    std::vector<std::byte> stored = read_elements<std::byte>(codes, range.first, range.count);
    stored.emplace_back();
    for (std::int64_t row = 0; row < count; ++row) {
      const std::int64_t start = (first + row) * columns;
      const std::byte* const from = &stored[start / 2 - range.first];
      for (std::int64_t at = 0; at < row_bytes; ++at) {
        destination[row * row_bytes + at] = start % 2 == 0 ? from[at] : from[at] << 4 | from[at + 1] >> 4;
      }
    }
  };
  const auto cached = [=](std::int64_t first, std::int64_t count) {
    return is_cached<std::byte>(codes, stored_bytes(first, count));
  };
  return computed_extent({rows, static_cast<std::uint64_t>(row_bytes),
                          std::max<std::int64_t>(kMostBytesAtOnce / row_bytes, 1), write, cached});
}

}  // namespace headrace::quantized

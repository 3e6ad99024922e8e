// What the exact and the integer kernels both know of the block types.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <type_traits>

#include "headrace/internal/block_types.h"

namespace headrace {

// The integers that the 4-bit codes of some types stand for.
using CodeTable = std::array<std::int8_t, 16>;
inline constexpr CodeTable kNonLinearValues{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
inline constexpr CodeTable kDoubledE2M1Values{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

constexpr const BlockLayout& layout_of(BlockType type) { return *find_block_layout(static_cast<std::uint32_t>(type)); }

// Calls `visit` with the type as a std::integral_constant.
template <std::size_t kFirst = 0, typename Visit>
void with_block_type(BlockType type, const Visit& visit) {
  if constexpr (kFirst < std::size(kBlockLayouts)) {
    constexpr BlockType kType = kBlockLayouts[kFirst].type;
    if (type == kType) return visit(std::integral_constant<BlockType, kType>());
    with_block_type<kFirst + 1>(type, visit);
  }
}

}  // namespace headrace

#pragma once

#include "headrace/weight_store.h"
#include "io/arena.h"

namespace headrace::detail {

// Reads an extent into a block of at least slot_bytes(extent.bytes), and returns where in the block it begins: at a
// multiple of `alignment`, the size of an element.
const std::byte* read_extent(const Extent& extent, Block block, Transfer transfer, int alignment);

inline Extent part_of(const Extent& extent, std::uint64_t offset, std::uint64_t bytes) {
  return {extent.source, extent.offset + offset, bytes};
}

}  // namespace headrace::detail

// Adding weights in any format to a store.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "headrace/weight_store.h"

namespace headrace {

// Some consecutive rows of a weight, as they rest. The grids of the format's planes begin at the first of them.
struct StoredRows {
  StorageFormat format;
  std::int64_t rows = 0;
  std::vector<Extent> planes;  // One for each plane of the format's encoding.
};

// As WeightStore::add, for a weight whose rows are those of `parts`, in order. A part may be in another format
// than the layout, and then stays in its own in memory. A device gets it in the layout's. Throws ArgumentError unless
// the extents have the sizes that the encodings give.
Weight add_record(WeightStore& store, WeightLayout layout, std::vector<StoredRows> parts);

// As standalone_weight.
Weight standalone_record(const Shape& shape, StorageFormat format, std::vector<StoredRows> parts);

// The parts of a weight that rests in `extents`, each of which holds whole rows of a format that is stored row by row.
// Values of 4 bits count as the bytes that hold their pairs.
std::vector<StoredRows> record_of(const Shape& shape, StorageFormat format, const std::vector<Extent>& extents);
// The reverse. None unless all the parts are in `format`, and that is stored row by row.
std::optional<std::vector<Extent>> extents_of(std::span<const StoredRows> parts, StorageFormat format);

// The bytes of a weight whose format is stored row by row, read through its store.
Extent extent_of_weight(Weight weight);
// Whether the weight's first rows are read in place from a GGUF file.
bool rests_in_gguf_file(const Weight& weight);

}  // namespace headrace

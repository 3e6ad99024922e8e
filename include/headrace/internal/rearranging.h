// Getting at the values of an arrangement: where they rest, or a part at a time. Only headrace's own adapters may use
// this header, which can change in any release.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "headrace/internal/arrangement.h"
#include "headrace/internal/stored_weight.h"
#include "headrace/weight_store.h"

namespace headrace::internal {

// Each extent is at least one panel, and smaller reads than this cost their latency and not their size.
inline constexpr std::uint64_t kLeastMeanRunBytes = 64 << 10;

// A tensor that an arrangement takes values from. It is read from `weight` if that is set, and otherwise from
// `extents`.
struct ArrangedSource {
  Shape shape;
  StorageFormat format;
  std::vector<Extent> extents{};
  std::optional<Weight> weight{};
};
using ArrangedSources = std::map<std::int64_t, ArrangedSource>;  // By their numbers.

// The parts of the sources' extents that hold the arrangement's rows, in order and in the sources' one format. None if
// it is not made of stored rows, or if they lie in so many short runs that streaming them from there would be slow.
std::optional<std::vector<Extent>> extents_in_place(const Arrangement& arrangement, const ArrangedSources& sources);

using StoredSources = std::map<std::int64_t, StoredWeight>;  // By their numbers. Each counts as its shown values.

// The arrangement as a nameless weight that rests in the sources' planes, in any mixture of formats. It may take runs
// of whole rows that share no block with other rows, stack transposed sources or join two of them along their shown
// rows, and exchange the last two dimensions. None for anything else, for many short runs, and if no source has a
// codec.
std::optional<StoredWeight> stored_in_place(const Arrangement& arrangement, const StoredSources& sources);

// The arrangement's values in `dtype`, as a weight for reading once, in order. They are put together as they are read,
// in buffers that follow the budget of `store`, where they go to or come from, but lie outside it: a 16th of it for
// each step of the arrangement (256 KiB to 8 MiB), and a quarter for a transpose (4 to 64 MiB). `store` may be null.
// Up to 256 KiB of values are put together at once, by this call.
//
// A transposed matrix that exceeds its buffer is made in bands. Extents give only a band's columns, unless their rows
// are shorter than a few KiB. A weight gives whole rows, so if there are many bands it is first copied to a nameless
// file in the store's offload_dir.
Weight rearranged(const Arrangement& arrangement, ArrangedSources sources, DType dtype, const WeightStore* store);

}  // namespace headrace::internal
